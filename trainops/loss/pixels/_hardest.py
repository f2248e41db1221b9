"""Finds the pixels with the greatest losses on all ranks, without sorting or sending them.

A loss's bits make a key of the same order. Each round counts the keys by their next 11 bits, adds
the counts of all ranks, and so learns 11 more bits of the key at which to cut. Pixels that tie
there share the places that are left, so the choice does not depend on which rank holds them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime._exchanges import exchange
from .._stages import operator
from ._stages import BAD_LABEL

# A cut is (key, wanted, ties), as in csrc/pixels/kernels.h: the hardest pixels are those above the
# key, and `wanted` of the `ties` that are at it.
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_ALL = torch.iinfo(torch.int64).max


def find_cut(losses: Tensor, hardest: int | float, group: ProcessGroup | None) -> Tensor:
    bits = 8 * losses.element_size()
    most, fraction = (_ALL, hardest) if isinstance(hardest, float) else (min(hardest, _ALL), 1.0)
    cut = None
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        counts = count_digits(losses, cut, shift)
        if group is not None:
            exchange(dist.all_reduce, group, counts)
        cut = narrow_cut(counts, cut, shift, bits, most, fraction)
    assert cut is not None
    return cut


@operator()
def count_digits(losses: Tensor, cut: Tensor | None, shift: int) -> Tensor:
    """Counts the keys that agree with the cut's above this digit. The first round has no cut."""
    first = (_lowest_key(8 * losses.element_size()) if cut is None else cut[0]) >> shift
    digits = (_keys(losses) >> shift) - first
    counted = (losses != -torch.inf) & (digits >= 0) & (digits < _DIGITS)
    return digits.new_zeros(_DIGITS).index_add_(0, digits.where(counted, 0), counted.long())


@operator()
def narrow_cut(
    counts: Tensor, cut: Tensor | None, shift: int, bits: int, most: int, fraction: float
) -> Tensor:
    """The first round asks for `fraction` of the pixels, but at least one and at most `most`."""
    key: Tensor | int
    if cut is None:
        key, wanted = _lowest_key(bits), (fraction * counts.sum().double()).long().clamp(1, most)
    else:
        key, wanted = cut[0], cut[1]
    above = counts.sum() - counts.cumsum(0)
    digit = (above >= wanted).sum(0, keepdim=True)
    return torch.cat([((key >> shift) + digit) << shift, wanted - above[digit], counts[digit]])


@operator()
def keep_hardest(
    losses: Tensor, target: Tensor, class_weight: Tensor | None, cut: Tensor, totals: Tensor
) -> tuple[Tensor, Tensor]:
    """`totals` over the chosen pixels only, and how much each pixel counts."""
    keys, (key, wanted, ties) = _keys(losses), cut
    tied = (wanted.double() / ties.clamp(min=1)).to(losses.dtype)
    shares = torch.where(keys == key, tied, keys > key).where(losses != -torch.inf, 0)
    kept, weights = shares != 0, shares.double()
    loss = (weights * losses).where(kept, 0).sum()
    if class_weight is not None:
        weights = weights * class_weight[target.flatten().long().where(kept, 0)]
    return torch.stack([loss, weights.sum(), totals[0, BAD_LABEL]])[None], shares


@torch.library.register_fake("_trainops_cross_entropy::count_digits")
def _(losses: Tensor, *_: Any) -> Tensor:
    return losses.new_empty(_DIGITS, dtype=torch.int64)


@torch.library.register_fake("_trainops_cross_entropy::narrow_cut")
def _(counts: Tensor, *_: Any) -> Tensor:
    return counts.new_empty(3)


@torch.library.register_fake("_trainops_cross_entropy::keep_hardest")
def _(losses: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(arguments[-1]), torch.empty_like(losses)


def _keys(losses: Tensor) -> Tensor:
    """NaN is the greatest, so that it reaches the mean."""
    integers = torch.int64 if losses.dtype == torch.float64 else torch.int32
    greatest = torch.iinfo(integers).max
    bits = losses.view(integers).masked_fill(losses.isnan(), greatest)
    return bits.where(bits >= 0, bits ^ greatest).long()


def _lowest_key(bits: int) -> int:
    return -(1 << (bits - 1))
