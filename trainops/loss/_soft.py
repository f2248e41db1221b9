"""Targets that give every class a probability, in plain differentiable torch."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from ..runtime._groups import position, stack_ranks


def soft_cross_entropy(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    group: ProcessGroup | None,
    start: int,
    num_classes: int,
    label_smoothing: float,
    z_loss: float,
    reduction: str,
) -> Tensor:
    own = slice(start, start + logits.shape[-1])
    if target.shape != logits.shape:
        if target.shape != (*logits.shape[:-1], num_classes):
            raise ValueError(
                f"class probabilities must cover this rank's classes or all {num_classes}, but "
                f"have shape {tuple(target.shape)} beside logits of {tuple(logits.shape)}."
            )
        if target.requires_grad and torch.is_grad_enabled():
            raise ValueError("for a gradient of the probabilities, pass only this rank's classes.")
        target = target[..., own]
    logits = logits.to(wide(logits.dtype))
    mass = target.to(logits.dtype)
    if label_smoothing:
        mass = mass * (1 - label_smoothing) + label_smoothing / num_classes
    if class_weight is not None:
        mass = mass * class_weight[own]

    # Each shard works from its own peak, so that large logits do not cancel.
    lowest = logits.new_full((*logits.shape[:-1], 1), torch.finfo(logits.dtype).min)
    peak = logits.detach().amax(-1, keepdim=True).maximum(lowest) if logits.shape[-1] else lowest
    below = logits - peak
    distance = -(mass * below.masked_fill((mass == 0) & below.isneginf(), 0)).sum(-1)
    width = torch.full_like(distance, logits.shape[-1])
    local = torch.stack([peak[..., 0], below.exp().sum(-1), mass.sum(-1), distance, width])
    peaks, exp_sums, masses, distances, widths = _StackRanks.apply(local, group).unbind(1)
    covered = (widths.sum(0) - num_classes).abs() <= num_classes * 2.0**-22
    private.assert_async(covered.all(), "trainops: the shards must cover each class once.")

    top = peaks.detach().amax(0)
    gaps = (top - peaks.detach()).where(exp_sums > 0, 0)
    log_total = (exp_sums * (-gaps).exp()).sum(0).log()
    losses = (distances + masses * gaps).sum(0) + masses.sum(0) * log_total
    if z_loss:
        losses = losses + z_loss * masses.sum(0) * (top + log_total).square()
    if reduction == "none":
        return losses
    return losses.sum() / (max(losses.numel(), 1) if reduction == "mean" else 1)


class _StackRanks(torch.autograd.Function):
    """Every rank goes on to the same loss, so its own row's gradient is already the whole."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.rank = position(group)[0]
        return stack_ranks(local, group).clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[ctx.rank], None
