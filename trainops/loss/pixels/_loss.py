"""The cross-entropy of a segmentation network, without its full-size logits."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _extension, _groups
from ...runtime import _torch_private as private
from .._sharded import as_class_weight
from . import _checks, _hardest, _stages


def pixel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    align_corners: bool = False,
    hardest: int | float | None = None,
    confusion: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """`F.cross_entropy` of logits that are resized linearly to the target, over all ranks.

    Every rank gets the same loss. The gradient is multiplied by the number of ranks, which DDP
    then divides by, so training equals that of one process with all the pictures.

    Args:
        logits: (N, classes, ...) with one to three sides of any size. -inf rules a class out.
        target: (N, ...) class indices, of any integer type. One out of range is an error on every
            rank.
        weight: (classes,), the same on every rank.
        align_corners: as in `F.interpolate`.
        hardest: only the pixels with the greatest losses count. An int is their number on all
            ranks together, and a float their share of the labelled pixels. Pixels that tie for
            the last places share them equally.
        confusion: int64 (classes, classes). Each labelled pixel of this rank adds 1 at
            [label, prediction].

    The loss is float32, or float64 for float64 logits. Where no rank has a labelled pixel, it and
    its gradient are 0.
    """
    _checks.check_tensors(logits, target, confusion)
    _checks.check_options(weight, ignore_index, label_smoothing, hardest)
    group = _groups.resolve(process_group)
    if weight is not None:
        weight = as_class_weight(weight, logits.shape[1], logits)
    if logits.is_cuda:
        _extension.available("pixels")
    target = (target if target.dtype == torch.uint8 else target.long()).contiguous()
    options = ignore_index, label_smoothing, bool(align_corners)
    kept = logits.requires_grad and torch.is_grad_enabled(), hardest is not None
    if not torch.compiler.is_compiling() and private.is_in_backward():
        confusion = None  # a checkpoint repeats a call that has been counted
    # Outside the autograd function, in which torch.compile lets nothing write to `confusion`.
    totals, log_sums, losses = _stages.pixel_losses(
        logits.detach(), target, weight, *options, *kept, confusion
    )
    shares = None
    if hardest is not None:
        cut = _hardest.find_cut(losses, hardest, group)
        totals, shares = _hardest.keep_hardest(losses, target, weight, cut, totals)
    if group is not None:
        totals = _groups.all_gather(totals[0], group)
    return _Mean.apply(logits, totals, target, weight, log_sums, shares, *options)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        totals: Tensor,  # a row for each rank
        target: Tensor,
        weight: Tensor | None,
        log_sums: Tensor,
        shares: Tensor | None,
        ignore_index: int,
        label_smoothing: float,
        align_corners: bool,
    ) -> Tensor:
        loss, divisor = _stages.pixel_mean(totals, logits.shape[1], logits.dtype == torch.float64)
        ctx.save_for_backward(logits, target, weight, log_sums, shares, divisor)
        ctx.options, ctx.ranks = (ignore_index, label_smoothing, align_corners), totals.shape[0]
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError(
                "pixel_cross_entropy has no double backward (create_graph). "
                "Use F.interpolate and F.cross_entropy for that loss."
            )
        logits, target, weight, log_sums, shares, divisor = ctx.saved_tensors
        options: tuple[int, float, bool] = ctx.options
        gradient = _stages.pixel_gradient(
            logits, target, weight, *options, log_sums, shares, upstream, divisor, ctx.ranks
        )
        return gradient, *[None] * 8
