"""Looks up each rank's tokens in a table whose rows are split between the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime import _torch_private as private
from ._batches import Batches


class Lookup(torch.autograd.Function):
    """Every rank looks up all ranks' tokens, with zeros for the rows that it lacks."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, own: Tensor, batches: Batches, start: int, num_classes: int
    ) -> Tensor:
        tokens = batches.join(own)  # padded with token 0, whose gradient is padded with zeros
        known = ((tokens >= 0) & (tokens < num_classes)).all()
        private.assert_async(known, "trainops: a token is outside [0, num_classes).")
        held = (tokens >= start) & (tokens < start + len(weight))
        rows = (tokens - start).where(held, 0)
        ctx.save_for_backward(rows, held)
        ctx.batches, ctx.classes = batches, len(weight)
        table = weight if len(weight) else weight.new_zeros((1, weight.shape[1]))
        return batches.own_sums(table[rows].masked_fill_(~held[:, None], 0)).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, held = ctx.saved_tensors
        # The average over the ranks, as DDP takes it of the trunk that sent this gradient.
        joined = ctx.batches.join(upstream).where(held[:, None], 0) / ctx.batches.ranks
        gradient = torch.ops.aten.embedding_dense_backward(
            joined, rows, max(ctx.classes, 1), -1, False
        )
        return gradient[: ctx.classes], None, None, None, None
