"""The head's product, margin and loss as one autograd node, which never needs all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..loss import _mixed, _stages
from ..loss._stages import CLASS_MASS, LOGIT_SUM, PEAK, SMOOTHING, TARGET_GRADIENT, TARGET_LOGIT
from ..runtime._dtypes import wide
from ..runtime._groups import stack_ranks
from . import _passes
from ._batches import Batches
from ._chunks import Block, Projection
from ._margins import Margin
from ._unit_rows import unit_rows, unit_rows_backward
from .epilogue import _choice
from .epilogue import _passes as epilogue


@dataclass(frozen=True)
class Step:
    """What a step of the head needs beside its differentiable inputs. Rows are of all ranks."""

    batches: Batches
    labels: Tensor  # (k * rows,): each row's first label, then each row's second, ...
    columns: Tensor  # the row of the weight that each label stands for; out of range if none
    label_weights: Tensor | None  # (k, rows); None for one label a row
    dtype: torch.dtype  # of the matrix products
    margin: Margin | None
    margin_factor: Tensor | float  # () or (rows,)
    quality: Tensor | None  # (rows,), for AdaFace
    sub_centres: int
    soft_cap: float | None
    ceiling: float | None  # other classes' logits above it are filtered
    workspace_bytes: int | None
    num_classes: int
    class_weight: Tensor | None  # of all classes
    row_weight: Tensor | None  # the same for the rows of the weight
    is_sampled: bool
    ignore_index: int
    label_smoothing: float
    z_loss: float
    reduction: str
    wants_accuracy: bool
    has_backward: bool

    def each_label(self, values: Tensor) -> list[Tensor]:
        """(k * rows,) as k of (rows,)."""
        weights = self.label_weights
        return [values] if weights is None else list(values.view(weights.shape).unbind())

    def product_options(self) -> tuple[bool, int, float | None, float | None]:
        return self.margin is not None, self.sub_centres, self.soft_cap, self.ceiling

    def epilogue_options(self) -> tuple[bool, int | None, Tensor, Tensor | None, bool]:
        normalise, smoothing = self.margin is not None, self.label_smoothing > 0
        return normalise, self.workspace_bytes, self.columns, self.row_weight, smoothing


class LinearLoss(torch.autograd.Function):
    """Keeps the first chunk. Backward starts there, frees it, and redoes the rest."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor | None]:
        joined = join_features(features, step.margin, step.dtype, step.batches)
        factors = joined, weight, bias, *step.product_options()
        labels = step.each_label(step.columns), step.row_weight, step.label_smoothing > 0
        projection, workspace = Projection(*factors, labels[0]), step.workspace_bytes
        ctx.step, peak = step, None
        if step.wants_accuracy and step.ceiling is not None:  # filtering hides the rivals that win
            peak = _passes.head_statistics(*factors[:-1], None, workspace, *labels)[0][:, PEAK]
        ctx.in_epilogue = _choice.serves(projection, workspace, step.label_weights is not None)
        kept: Any
        if ctx.in_epilogue:
            keep = epilogue.kept_classes(projection, workspace) if step.has_backward else 0
            arguments = joined, weight, bias, *step.epilogue_options()
            statistics, *kept = epilogue.epilogue_statistics(*arguments, keep)
        elif torch.compiler.is_compiling():
            statistics, *kept = _passes.head_statistics(*factors, workspace, *labels)
        else:
            ctx.chunks = projection.chunks(workspace)
            statistics, *kept = _passes.collect_statistics(projection, ctx.chunks, *labels)
        if not torch.compiler.is_compiling():  # out of autograd's hands, backward can free it
            ctx.kept, kept = kept, []
        loss, accuracy, terms, cells, divisor = _losses(step, projection, statistics, peak)
        ctx.save_for_backward(features, joined, weight, bias, terms, cells, divisor, *kept)
        if accuracy is not None:
            ctx.mark_non_differentiable(accuracy)
        return loss[step.batches.own_rows()].clone() if loss.dim() else loss, accuracy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        features, joined, weight, bias, terms, cells, divisor, *saved = ctx.saved_tensors
        step: Step = ctx.step
        needs, kept = list(ctx.needs_input_grad[:3]), saved
        if not saved:  # it is overwritten, so a second backward recomputes it
            kept, ctx.kept = ctx.kept, []
        if step.reduction == "none":  # each rank has made a loss of its own: take their average
            upstream = step.batches.join(upstream) / step.batches.ranks
        factors = joined, weight, bias, *step.product_options()
        labels = step.each_label(step.columns), step.row_weight
        rest = (*labels, terms, cells, upstream, divisor, needs)
        if ctx.in_epilogue:
            product = joined, weight, bias, *step.epilogue_options()
            needed = epilogue.epilogue_gradients(*product, kept, terms, upstream, divisor, needs)
            kept = []  # before the exchange takes memory
        elif saved:
            arguments = *factors, step.workspace_bytes, saved[0], *rest
            needed = _passes.head_gradients(*arguments)
        else:
            projection = Projection(*factors, labels[0])

            def block_of(chunk: slice) -> Block:
                return kept.pop() if kept else projection.logits(chunk)

            needed = _passes.compute_gradients(projection, ctx.chunks, block_of, True, *rest)
        found = list(needed)
        d_joined, d_weight, d_bias = [found.pop(0) if need else None for need in needs]

        if step.dtype == torch.float16 and d_weight is not None and step.batches.ranks > 1:
            _share_overflow(d_weight, d_weight if d_joined is None else d_joined, step.batches)
        d_features = None if d_joined is None else step.batches.return_gradient(d_joined)
        if d_features is not None and step.margin is not None:
            unit_rows_backward(d_features.mul_(step.margin.scale), features.to(d_features.dtype))
        return d_features, d_weight, d_bias, None


def join_features(
    own: Tensor, margin: Margin | None, dtype: torch.dtype, batches: Batches
) -> Tensor:
    """All ranks' features. Under a margin, they take the length of its scale."""
    if margin is not None:
        own = unit_rows(own, wide(dtype)).mul_(margin.scale)
    return batches.join(own.to(dtype))


def _losses(
    step: Step, projection: Projection, statistics: Tensor, peak: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor]:
    """The loss, the accuracy, and the terms, cells and divisor of the logits' gradient.

    `peak` is for the accuracy, where that of the statistics is not the plain logits'.
    """
    weights, group, accuracy, cells = step.label_weights, step.batches.group, None, None
    needs_plain = step.wants_accuracy or weights is not None
    plain = statistics[:, TARGET_LOGIT].clone() if needs_plain else statistics
    slope = _apply_margin(step, projection, statistics)
    excess = _smooth_over_sample(step, projection, statistics)
    if step.wants_accuracy:
        rivals = torch.stack([statistics[:, PEAK] if peak is None else peak, plain], 1)
        shards = stack_ranks(torch.cat([statistics, rivals], 1), group)
        accuracy, shards = _accuracy(step, shards), shards[..., :-2].contiguous()
    else:
        shards = stack_ranks(statistics, group)
    largest = _largest_loss(step)
    loss, terms, divisor = _stages.row_losses(
        shards,
        step.labels,
        step.num_classes,
        step.ignore_index,
        step.class_weight,
        step.label_smoothing,
        step.z_loss,
        step.reduction if weights is None and largest is None else "none",
    )
    if largest is not None:
        counted = (step.labels != step.ignore_index)[None]
        rows = loss.clamp(max=largest), counted.to(loss.dtype), counted
        loss, divisor = _mixed.mix_losses(*rows, step.reduction)
    if excess is not None:
        terms[:, TARGET_GRADIENT].sub_(excess[1] * terms[:, SMOOTHING])
        terms[:, SMOOTHING].mul_(excess[0])
    if slope is not None:
        terms[:, TARGET_GRADIENT].mul_(slope)
    if weights is not None:
        labels = step.labels.view(weights.shape)
        counted = labels != step.ignore_index
        loss, divisor = _mixed.mix_losses(loss, weights, counted, step.reduction)
        terms, cells = _mixed.mix_terms(terms, labels, weights, plain, step.class_weight)
    return loss, accuracy, terms, cells, divisor


def _largest_loss(step: Step) -> float | None:
    """A bound on a row's value, not on its gradient. It is one for plain cross-entropy only."""
    is_weighted = step.label_weights is not None or step.class_weight is not None
    if step.margin is None or is_weighted or step.label_smoothing or step.z_loss:
        return None
    return step.margin._largest_loss


def _apply_margin(step: Step, projection: Projection, statistics: Tensor) -> Tensor | None:
    """Replaces the target logits in `statistics`. Returns the derivative of the replacement."""
    margin, classes, dtype = step.margin, projection.weight.shape[0], statistics.dtype
    if margin is None or not classes:
        return None
    # From the weights themselves: a half-precision logit is too coarse to take an angle from.
    is_simple = step.label_weights is None and step.sub_centres == 1
    tensors = statistics, projection.features, projection.weight, step.columns
    if (
        is_simple
        and not isinstance(step.margin_factor, Tensor)
        and _stages.has_short_cuts(*tensors)
        and (options := margin._for_kernel(step.margin_factor))
    ):
        return torch.ops._trainops_cross_entropy.apply_margin(*tensors, margin.scale, *options)
    centres = projection.weight[step.columns.clamp(0, classes - 1)]
    products = unit_rows(projection.centres(centres), dtype)
    del centres
    features = unit_rows(projection.features, dtype)
    if is_simple:
        cosine = products.mul_(features).sum(1)
    else:
        k = 1 if step.label_weights is None else step.label_weights.shape[0]
        products = products.view(k, features.shape[0], step.sub_centres, features.shape[1])
        cosine = products.mul_(features[:, None]).sum(3).amax(2)
    labels = step.labels.clamp(0, step.num_classes - 1).view(cosine.shape)
    penalised, slope = margin._penalise(cosine, step.margin_factor, step.quality, labels)
    owned = statistics[:, _stages.OWNERS] > 0
    statistics[:, TARGET_LOGIT] = (margin.scale * penalised.flatten()).where(owned, 0)
    return slope.flatten().where(owned, 0)


def _smooth_over_sample(
    step: Step, projection: Projection, statistics: Tensor
) -> tuple[Tensor, Tensor] | None:
    """With class weights, `row_losses` spreads the smoothing over all classes, not those drawn.

    Scales the statistics up for that. Returns the ratio, and the weight that it adds to a label.
    """
    if not (step.is_sampled and step.label_smoothing) or step.class_weight is None:
        return None
    drawn = stack_ranks(statistics.new_full((), projection.weight.shape[0]), step.batches.group)
    ratio = step.num_classes / drawn.sum()
    added = (ratio - 1) * _mixed.label_weights(step.class_weight, step.labels)
    statistics[:, LOGIT_SUM].mul_(ratio).add_(added * statistics[:, TARGET_LOGIT])
    statistics[:, CLASS_MASS].mul_(ratio)
    return ratio, added


def _accuracy(step: Step, shards: Tensor) -> Tensor:
    """The last two columns are the peak of the other classes, and the label's plain logit."""
    is_right = shards[..., -1].sum(0) > shards[..., -2].amax(0)
    counts = (step.labels != step.ignore_index).to(shards.dtype)
    if step.label_weights is not None:
        counts = counts * step.label_weights.flatten()
    total = counts.sum()
    return (counts * is_right).sum() / total.where(total != 0, 1)


def _share_overflow(d_weight: Tensor, witness: Tensor, batches: Batches) -> None:
    """Puts a NaN in every shard if one overflowed: a gradient scaler looks only at its own."""
    is_finite = witness.sum(dtype=wide(witness.dtype)).isfinite().to(torch.uint8)
    d_weight[:1, :1].masked_fill_(stack_ranks(is_finite, batches.group).min() == 0, torch.nan)
