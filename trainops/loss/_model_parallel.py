"""Cross-entropy for one process that holds shards of the logits on several devices."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from . import _stages
from ._sharded import as_labels, as_rows, check_floats

_IGNORE_INDEX = -100


class ModelParallelCrossEntropy(nn.Module):
    """The batch mean of the cross-entropy over `logit_parts`, joined along the classes."""

    def forward(
        self,
        compute_loss: bool,
        fp16: bool,
        onehot_parts: Tensor | Sequence[Tensor],
        *logit_parts: Tensor,
    ) -> Tensor:
        """Returns the loss on the first part's device.

        Args:
            compute_loss: if false the value is a placeholder 1, with the loss's gradients.
            fp16: marks half logits. With or without it, each part is read in its own dtype,
                the arithmetic is float32 or wider, and its gradient comes back in its dtype.
            onehot_parts: a sparse or dense (batch, classes of that part) tensor for each part.
                Or (batch,) indices among all classes: one tensor, or a copy for each part.
            logit_parts: (batch, classes of that part) each, in class order, on any devices.
        """
        _check_parts(logit_parts)
        target = _class_indices(onehot_parts, logit_parts)
        labels = as_labels(target.to(logit_parts[0].device), logit_parts[0], "logits")
        for part in logit_parts:
            _stages.load_kernels(part)
        return _PartsLoss.apply(compute_loss, labels, *map(as_rows, logit_parts))


class _PartsLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute_loss: bool, target: Tensor, *parts: Tensor) -> Tensor:
        *ctx.starts, num_classes = _starts(parts)
        # A copy between GPUs waits for both, so all copies come before, or after, all kernels.
        ctx.targets = [target.to(part.device) for part in parts]
        statistics = [
            _stages.row_statistics(part, labels, start, _IGNORE_INDEX, None, False, None)
            for part, labels, start in zip(parts, ctx.targets, ctx.starts, strict=True)
        ]
        shards = torch.stack([shard.to(target.device) for shard in statistics])
        loss, terms, divisor = _stages.row_losses(
            shards, target, num_classes, _IGNORE_INDEX, None, 0.0, 0.0, "mean"
        )
        ctx.save_for_backward(terms, divisor, *parts)
        return loss if compute_loss else torch.ones_like(loss)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        terms, divisor, *parts = ctx.saved_tensors
        copies = [[t.to(part.device) for t in (terms, upstream, divisor)] for part in parts]
        gradients = [part.new_empty(part.shape) for part in parts]
        for gradient, part, labels, start, copy in zip(
            gradients, parts, ctx.targets, ctx.starts, copies, strict=True
        ):
            _stages.logit_gradient(gradient, part, labels, start, None, *copy)
        return None, None, *gradients


def _starts(parts: Sequence[Tensor]) -> list[int]:
    """The first class of each part, and last the number of classes."""
    return list(accumulate((part.shape[1] for part in parts), initial=0))


def _check_parts(parts: Sequence[Tensor]) -> None:
    if not parts:
        raise ValueError("pass at least one part of the logits.")
    for part in parts:
        check_floats("logits", part)
        if part.dim() != 2 or len(part) != len(parts[0]):
            shapes = [tuple(part.shape) for part in parts]
            raise ValueError(f"the parts must be (batch, classes) with one batch, not {shapes}.")
        if wide(part.dtype) != wide(parts[0].dtype):
            raise TypeError("either all parts of the logits are float64, or none.")


def _class_indices(labels: Tensor | Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    labels = [labels] if isinstance(labels, Tensor) else labels
    shapes = [tuple(label.shape) for label in labels]
    device, batch = parts[0].device, len(parts[0])
    if set(shapes) == {(batch,)}:
        for copy in labels[1:]:
            same = (copy.to(labels[0].device) == labels[0]).all()
            private.assert_async(same, "the copies of the class indices must be equal.")
        return labels[0]
    if shapes != (expected := [tuple(part.shape) for part in parts]):
        raise ValueError(
            f"onehot_parts must have the logits' shapes {expected}, or be ({batch},) class "
            f"indices, but has shapes {shapes}."
        )
    target = torch.zeros(batch, dtype=torch.int64, device=device)
    ones = torch.zeros_like(target)
    for onehot, start in zip(labels, _starts(parts), strict=False):
        # The raw entries, since coalescing them would wait for the GPU.
        indices, values = private.sparse_entries(onehot.to_sparse_coo())
        (rows, columns), values = indices.to(device), values.to(device)
        target.index_add_(0, rows, (columns + start) * (values == 1))
        # Any value but 0 and 1 spoils its row's count.
        ones.index_add_(0, rows, torch.where(values == 1, 1, 2 * (values != 0)))
    private.assert_async((ones == 1).all(), "onehot_parts must hold exactly one 1 in each row.")
    return target
