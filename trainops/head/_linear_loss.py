"""The head's product, margin and loss as one autograd node, which never needs all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..loss import _stages
from ..runtime._dtypes import wide
from ..runtime._groups import stack_ranks
from ._batches import Batches
from ._chunks import Projection, multiply
from ._margins import Margin
from ._unit_rows import unit_rows, unit_rows_backward


@dataclass(frozen=True)
class Step:
    """What a step of the head needs beside its differentiable inputs."""

    batches: Batches
    target: Tensor  # the joined labels
    columns: Tensor  # the row of the weight that each label stands for; out of range if none
    dtype: torch.dtype  # of the matrix products
    margin: Margin | None
    workspace_bytes: int | None
    num_classes: int
    ignore_index: int
    label_smoothing: float
    z_loss: float


class LinearLoss(torch.autograd.Function):
    """Forward ends on the first chunk and keeps it. Backward starts there and redoes the rest."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, step: Step
    ) -> Tensor:
        projection = Projection.of(features, weight, bias, step.margin, step.dtype, step.batches)
        ctx.step, ctx.chunks = step, projection.chunks(step.workspace_bytes)

        statistics, smoothing = None, step.label_smoothing > 0
        for chunk in reversed(ctx.chunks):
            ctx.kept = None  # frees the last chunk before the next is made
            ctx.kept = projection.logits(chunk)
            statistics = _stages.row_statistics(
                ctx.kept[0], step.columns, chunk.start, None, None, smoothing, statistics
            )
        assert statistics is not None
        slope = _apply_margin(step.margin, projection, step.columns, statistics)
        loss, terms, divisor = _stages.row_losses(
            stack_ranks(statistics, step.batches.group),
            step.target,
            step.num_classes,
            step.ignore_index,
            None,
            step.label_smoothing,
            step.z_loss,
            "mean",
        )
        if slope is not None:
            terms[:, _stages.TARGET_GRADIENT].mul_(slope)
        ctx.save_for_backward(features, projection.features, weight, bias, terms, divisor)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, joined, weight, bias, terms, divisor = ctx.saved_tensors
        step, (for_features, for_weight, for_bias, _) = ctx.step, ctx.needs_input_grad
        projection = Projection(joined, weight, bias, normalise=step.margin is not None)
        sums = wide(step.dtype)
        d_joined = joined.new_empty(joined.shape, dtype=sums) if for_features else None
        d_weight = weight.new_empty(weight.shape) if for_weight else None
        d_bias = torch.empty_like(bias) if for_bias else None

        for chunk in ctx.chunks:
            (logits, factors), ctx.kept = ctx.kept or projection.logits(chunk), None
            _stages.logit_gradient(
                logits, logits, step.columns, chunk.start, None, terms, upstream, divisor
            )
            if d_joined is not None:
                multiply(logits, factors, d_joined, add=chunk.start > 0)
            if d_weight is not None:
                multiply(logits.T, joined, d_weight[chunk])
                if projection.normalise:
                    unit_rows_backward(d_weight[chunk], weight[chunk])
            if d_bias is not None:
                d_bias[chunk] = logits.sum(0, dtype=sums)
            del logits, factors

        if step.dtype == torch.float16 and d_weight is not None and step.batches.ranks > 1:
            _share_overflow(d_weight, d_weight if d_joined is None else d_joined, step.batches)
        d_features = None if d_joined is None else step.batches.return_gradient(d_joined)
        if d_features is not None and step.margin is not None:
            unit_rows_backward(d_features.mul_(step.margin.scale), features.to(sums))
        return d_features, d_weight, d_bias, None


def _share_overflow(d_weight: Tensor, witness: Tensor, batches: Batches) -> None:
    """Puts a NaN in every shard if one overflowed: a gradient scaler looks only at its own."""
    zero_or_nan = witness.sum(dtype=wide(witness.dtype)).mul_(0)
    d_weight[:1, :1].add_(stack_ranks(zero_or_nan, batches.group).sum())


def _apply_margin(
    margin: Margin | None, projection: Projection, columns: Tensor, statistics: Tensor
) -> Tensor | None:
    """Replaces the target logits in `statistics`. Returns the derivative of the replacement."""
    if margin is None or not len(projection.weight):
        return None
    # From the weights themselves: a half-precision logit is too coarse to take an angle from.
    centres = projection.weight[columns.clamp(0, len(projection.weight) - 1)]
    products = unit_rows(centres, statistics.dtype)
    del centres
    cosine = products.mul_(unit_rows(projection.features, statistics.dtype)).sum(1)
    penalised, slope = margin._penalise(cosine)
    owned = statistics[:, _stages.OWNERS] > 0
    statistics[:, _stages.TARGET_LOGIT] = (margin.scale * penalised).where(owned, 0)
    return slope
