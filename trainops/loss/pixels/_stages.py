"""The stages of the pixel loss, as torch ops.

    pixel_losses     resizes and takes each pixel's loss    -> this rank's totals
    pixel_mean       adds the totals of all ranks           -> the loss
    pixel_gradient   resizes again, and gathers the pixels' gradients into the coarse logits'

The definitions here are plain torch and run on any device. Once csrc/pixels is loaded, its kernels
take over for CUDA tensors.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._dtypes import wide
from .._stages import operator
from ._resize import Axis

# The columns of the totals, as in csrc/pixels/kernels.h. The last is the label that is furthest out
# of range, or 0. It travels with the sums, so that every rank raises and none is left waiting.
LOSS, WEIGHT, BAD_LABEL = range(3)

# Plain torch resizes about this many logits at a time.
_BLOCK_ELEMENTS = 1 << 19


@operator("confusion")
def pixel_losses(
    logits: Tensor,  # (N, classes, ...)
    target: Tensor,  # (N, ...) uint8 or int64, contiguous
    class_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    align_corners: bool,
    keeps_log_sums: bool,
    keeps_losses: bool,
    confusion: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The (1, 3) totals, and each pixel's logsumexp and loss, flat, or empty if they are not kept.

    A pixel that does not count has a logsumexp of inf and a loss of -inf.
    """
    classes, weights = logits.shape[1], _weights(class_weight, logits)
    totals, log_sums, losses = _outputs(logits, target, keeps_log_sums, keeps_losses)
    sums, axes = totals.zero_()[0], _axes(logits, target, align_corners)
    for pictures, rows in _blocks(logits, axes):
        where = pictures, slice(rows.start, rows.stop)
        block, given = _resized(logits[pictures], axes, rows), target[where].long()
        labels, counted = _counted(given, classes, ignore_index)
        peak, best = block.max(-1)
        block = block - peak[..., None]
        above = block.exp().sum(-1).log()
        weight = weights[labels].where(counted, 0)
        loss = (
            (1 - label_smoothing) * weight * (above - block.gather(-1, labels[..., None])[..., 0])
        )
        if label_smoothing:
            loss += label_smoothing / classes * ((above[..., None] - block) * weights).sum(-1)

        sums[LOSS] += loss.where(counted, 0).sum(dtype=torch.float64)
        sums[WEIGHT] += weight.sum(dtype=torch.float64)
        outside = given.where(~counted & (given != ignore_index), 0).flatten().double()
        sums[BAD_LABEL] = _furthest(torch.cat([sums[BAD_LABEL:], outside]))
        if keeps_log_sums:
            log_sums.view(target.shape)[where] = (peak + above).where(counted, torch.inf)
        if keeps_losses:
            losses.view(target.shape)[where] = loss.where(counted, -torch.inf)
        if confusion is not None:
            cells = (labels * classes + best).flatten()
            confusion.view(-1).index_add_(0, cells, counted.flatten().long())
    return totals, log_sums, losses


@operator()
def pixel_mean(totals: Tensor, classes: int, is_double: bool) -> tuple[Tensor, Tensor]:
    """From (ranks, 3) totals, the loss and what it was divided by."""
    label = _furthest(totals[:, BAD_LABEL])
    if totals.device.type != "cpu":
        private.assert_async(label == 0, f"trainops: a pixel's label is outside [0, {classes}).")
    elif label:
        raise IndexError(
            f"label {int(label)} is outside [0, {classes}). "
            f"Pass ignore_index={int(label)} if it marks pixels without a class."
        )
    sums, dtype = totals.sum(0), torch.float64 if is_double else torch.float32
    divisor = sums[WEIGHT].where(sums[WEIGHT] != 0, 1)
    return (sums[LOSS] / divisor).to(dtype), divisor.to(dtype)


@operator()
def pixel_gradient(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    align_corners: bool,
    log_sums: Tensor,
    shares: Tensor | None,  # how much each pixel counts, from 0 to 1
    upstream: Tensor,
    divisor: Tensor,
    ranks: int,
) -> Tensor:
    classes, weights = logits.shape[1], _weights(class_weight, logits)
    smoothing = label_smoothing / classes * weights
    sums, axes = torch.zeros_like(logits, dtype=weights.dtype), _axes(logits, target, align_corners)
    for pictures, rows in _blocks(logits, axes):
        where = pictures, slice(rows.start, rows.stop)
        labels, counted = _counted(target[where].long()[..., None], classes, ignore_index)
        hard = (1 - label_smoothing) * weights[labels]
        block = _resized(logits[pictures], axes, rows)
        block.sub_(log_sums.view(*target.shape, 1)[where]).exp_().mul_(hard + smoothing.sum())
        block.sub_(smoothing).scatter_(-1, labels, block.gather(-1, labels) - hard)
        block.masked_fill_(~counted, 0)
        if shares is not None:
            block *= shares.view(*target.shape, 1)[where]
        for dim, axis in reversed(list(enumerate(axes, 1))):
            block = axis.gather(block, dim, rows if dim == 1 else range(axis.fine))
        under = axes[0].under(rows)
        sums[pictures, :, under.start : under.stop] += block.movedim(-1, 1)
    return sums.mul_(upstream / divisor * ranks).to(logits.dtype)


@torch.library.register_fake("_trainops_cross_entropy::pixel_losses")
def _(logits: Tensor, target: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _outputs(logits, target, *arguments[4:6])


@torch.library.register_fake("_trainops_cross_entropy::pixel_mean")
def _(totals: Tensor, classes: int, is_double: bool) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if is_double else torch.float32
    return totals.new_empty((), dtype=dtype), totals.new_empty((), dtype=dtype)


@torch.library.register_fake("_trainops_cross_entropy::pixel_gradient")
def _(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


def _outputs(
    logits: Tensor, target: Tensor, keeps_log_sums: bool, keeps_losses: bool
) -> tuple[Tensor, Tensor, Tensor]:
    log_sums, losses = (
        logits.new_empty(target.numel() if is_kept else 0, dtype=wide(logits.dtype))
        for is_kept in (keeps_log_sums, keeps_losses)
    )
    return logits.new_empty((1, 3), dtype=torch.float64), log_sums, losses


def _axes(logits: Tensor, target: Tensor, align_corners: bool) -> list[Axis]:
    sides = zip(logits.shape[2:], target.shape[1:], strict=True)
    return [Axis.of(coarse, fine, align_corners) for coarse, fine in sides]


def _blocks(logits: Tensor, axes: list[Axis]) -> Iterator[tuple[slice, range]]:
    """Several whole pictures, or else some pixels of one along its first axis."""
    height = axes[0].fine
    row = logits.shape[1] * math.prod(max(axis.coarse, axis.fine) for axis in axes) // height
    rows = max(1, _BLOCK_ELEMENTS // row)
    pictures = max(1, rows // height)
    for first in range(0, len(logits), pictures):
        for top in range(0, height, rows):
            yield slice(first, first + pictures), range(top, min(top + rows, height))


def _resized(logits: Tensor, axes: list[Axis], rows: range) -> Tensor:
    """A new tensor, with the classes last."""
    under, dtype = axes[0].under(rows), wide(logits.dtype)
    block = logits[:, :, under.start : under.stop].movedim(1, -1).to(dtype).contiguous()
    block = block.clamp(min=torch.finfo(dtype).min / 2)  # -inf would turn into NaN
    for dim, axis in enumerate(axes, 1):
        block = axis.resize(block, dim, rows if dim == 1 else range(axis.fine))
    return block


def _counted(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels with 0 where they do not count, and where they do."""
    counted = (labels != ignore_index) & (labels >= 0) & (labels < classes)
    return labels.where(counted, 0), counted


def _weights(class_weight: Tensor | None, logits: Tensor) -> Tensor:
    if class_weight is None:
        return logits.new_ones(logits.shape[1], dtype=wide(logits.dtype))
    return class_weight


def _furthest(labels: Tensor) -> Tensor:
    return labels.gather(0, labels.abs().argmax(0, keepdim=True))[0]
