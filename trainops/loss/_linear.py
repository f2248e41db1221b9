"""The product that gives each rank its slice of the logits, for a batch that all ranks share."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..runtime import _groups


def sharded_linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """`F.linear` onto this rank's classes, with the gradient of all classes for `hidden`.

    `hidden` is the same on every rank. `weight` and `bias` hold this rank's rows.
    """
    group = _groups.resolve(process_group)
    return F.linear(hidden if group is None else _SumGradient.apply(hidden, group), weight, bias)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        total = upstream.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
