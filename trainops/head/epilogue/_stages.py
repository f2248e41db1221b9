"""The product with each of its two epilogues, in plain torch. `_kernels.py` mirrors them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...loss._stages import row_statistics
from ...runtime._dtypes import wide

# A shift serves a row whose peak is this near. bfloat16 reaches from exp(-87) to exp(88), and the
# rest of that range is for the smaller logits, the products' sums and the upstream gradient.
WINDOW = 50.0


class Product(NamedTuple):
    """Of one chunk of classes. Every tensor is contiguous."""

    features: Tensor
    factors: Tensor  # the weights, in the features' dtype
    bias: Tensor | None


def add_statistics(
    product: Product,
    statistics: Tensor,  # (rows, 6), of the classes so far
    columns: Tensor,
    start: int,  # the column of the chunk's first class
    class_weight: Tensor | None,
    smoothing: bool,
    shift: Tensor | None,
    out: Tensor | None,  # for exp(logit - shift): finite even past the window; any value at a label
) -> None:
    logits = _logits(product)
    statistics.copy_(
        row_statistics(logits, columns, start, None, class_weight, smoothing, statistics)
    )
    if out is not None and shift is not None:
        out[: len(logits), : logits.shape[1]] = (
            logits.sub_(shift[:, None]).clamp_(max=WINDOW).exp_()
        )


def write_exponentials(
    product: Product, shift: Tensor, factor: Tensor, is_needed: Tensor | None, out: Tensor
) -> None:
    """factor * exp(logit - shift), unless `is_needed` holds False. A factor of 0 gives 0."""
    values = _logits(product).sub_(shift[:, None]).exp_().mul_(factor[:, None])
    values.masked_fill_(factor[:, None] == 0, 0)
    into = out[: len(values), : values.shape[1]]
    into.copy_(values if is_needed is None else values.where(is_needed, into))


def _logits(product: Product) -> Tensor:
    features, factors, bias = product
    dtype = wide(features.dtype)
    logits = features.new_empty((len(features), len(factors)), dtype=dtype)
    torch.mm(features.to(dtype), factors.to(dtype).T, out=logits)  # `out` keeps autocast away
    return logits if bias is None else logits.add_(bias)
