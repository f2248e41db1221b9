"""How backward splits a row's gradient between E and the small operands."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...loss._stages import operator
from ._stages import WINDOW


class Form(NamedTuple):
    """A row's gradient is `scale` times: factor * exp(logit - shift), or at its label `cell`."""

    shift: Tensor
    factor: Tensor
    cell: Tensor
    scale: Tensor
    is_stale: Tensor  # 1 where what forward stored is not of this form


def form_of(terms: Tensor, guess: Tensor | None, upstream: Tensor, divisor: Tensor) -> Form:
    """Keeps forward's `guess` of a shift where E, the label's cell and the scale are in range."""
    return Form(*gradient_form(terms, guess, upstream, divisor, WINDOW).unbind())


@operator()
def gradient_form(
    terms: Tensor, guess: Tensor | None, upstream: Tensor, divisor: Tensor, window: float
) -> Tensor:
    peak, factor, _, cell = terms.unbind(1)
    guess = peak if guess is None else guess
    above = guess - peak
    scale, size = factor * above.exp(), torch.maximum(factor.abs(), cell.abs())
    fits = (above < window) & (size < math.exp(window) * scale.abs())
    is_stale = ~fits & (size != 0)  # a row without gradient needs only a scale of 0
    form = Form(
        guess.where(fits, peak),
        factor.masked_fill(fits, 1),
        (cell / scale).where(fits, cell),
        scale.where(fits, is_stale) * (upstream / divisor),
        is_stale,
    )
    return torch.stack(form)
