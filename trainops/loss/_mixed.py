"""Several weighted labels a row, as mixup and CutMix make them.

Each label counts as a row of its own in the statistics and the losses. The gradients of a row's
labels are all of one form, so a single pass writes their sum, and the labels' own cells follow.
Labels and their weights are (k, rows) here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..runtime._groups import stack_ranks
from . import _stages


def check_weights(target_weight: Tensor, target: Tensor, inputs: Tensor) -> None:
    rows = tuple(inputs.shape[:-1])
    fits = target.dim() > 0 and target.shape[:-1] == rows and target.shape[-1] > 0
    if not fits or target_weight.shape != target.shape:
        raise ValueError(
            f"with k labels a row, target and target_weight must both have shape {rows} + (k,), "
            f"not {tuple(target.shape)} and {tuple(target_weight.shape)}."
        )
    if target_weight.device != inputs.device:
        raise ValueError(f"target_weight is on {target_weight.device}, not on {inputs.device}.")
    if target_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("the loss has no gradient for target_weight. Pass it detached.")


def mix_losses(
    losses: Tensor, weights: Tensor, counted: Tensor, reduction: str
) -> tuple[Tensor, Tensor]:
    """The loss, and what it was divided by: as for torch's soft targets, the number of rows."""
    rows = (losses.view(weights.shape) * weights).where(weights != 0, 0).sum(0)
    divisor = counted.any(0).sum().clamp(min=1) if reduction == "mean" else rows.new_ones(())
    divisor = divisor.to(rows.dtype)
    return rows if reduction == "none" else rows.sum() / divisor, divisor


def mix_terms(
    terms: Tensor, labels: Tensor, weights: Tensor, logits: Tensor, class_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The (rows, 4) terms away from the labels, and the (k, rows) gradient at each.

    `logits` are the labels' own, without a margin. Only a label's owner needs them to be right.
    """
    peak, softmax, smoothing, at_target = terms.view(*labels.shape, 4).unbind(2)
    softmax, smoothing, at_target = softmax * weights, smoothing * weights, at_target * weights
    active = softmax != 0
    # No logit but the labels' is above any peak, so the lowest keeps every factor in range.
    lowest = peak.where(active, torch.inf).amin(0).nan_to_num(posinf=0)
    factor = (softmax * (lowest - peak).exp()).where(active, 0).sum(0)
    merged = torch.stack([lowest, factor, smoothing.sum(0), torch.zeros_like(lowest)], 1)

    # [i, j] is what label j's loss gives the cell of label i.
    mass = 1 if class_weight is None else label_weights(class_weight, labels)[:, None]
    as_other = (softmax * (logits.view(labels.shape)[:, None] - peak).exp()).where(active, 0)
    cells = at_target.where(labels[:, None] == labels, as_other - smoothing * mass)
    return merged, cells.sum(1)


def label_weights(class_weight: Tensor, labels: Tensor) -> Tensor:
    """Any weight for a label that is no class."""
    return class_weight[labels.clamp(0, len(class_weight) - 1)]


class MixedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor,
        class_weight: Tensor | None,
        group: ProcessGroup | None,
        start: int,
        num_classes: int,
        ignore_index: int,
        label_smoothing: float,
        z_loss: float,
        reduction: str,
        inplace: bool,
    ) -> Tensor:
        options = start, ignore_index, class_weight, label_smoothing > 0, None
        statistics = torch.cat([_stages.row_statistics(logits, each, *options) for each in labels])
        objective = num_classes, ignore_index, class_weight, label_smoothing, z_loss, "none"
        shards = stack_ranks(statistics, group)
        losses, terms, _ = _stages.row_losses(shards, labels.flatten(), *objective)
        counted = labels != ignore_index
        loss, divisor = mix_losses(losses, weights, counted, reduction)
        own = statistics[:, _stages.TARGET_LOGIT]
        terms, cells = mix_terms(terms, labels, weights, own, class_weight)
        columns = (labels - start).where(counted, -1)
        ctx.save_for_backward(logits, columns, class_weight, terms, cells, divisor)
        ctx.start, ctx.inplace = start, inplace
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, columns, class_weight, terms, cells, divisor = ctx.saved_tensors
        gradient = _stages.room_for_gradient(logits, ctx.inplace)
        nowhere = torch.full_like(columns[0], -1)
        _stages.logit_gradient(
            gradient, logits, nowhere, ctx.start, class_weight, terms, upstream, divisor
        )
        _stages.write_cells(gradient, columns, 0, cells * (upstream / divisor))
        return gradient, *[None] * 11
