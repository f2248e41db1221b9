"""Copies between NCHW and channels-last. A gradient gets the layout that it would have had."""

from typing import Any

import torch
from torch import Tensor

from ._operand import CHANNELS_LAST


def to_channels_last(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """With autocast's cast, if `dtype` is not that of x."""
    return _Convert.apply(x, dtype or x.dtype, CHANNELS_LAST[x.dim()], torch.contiguous_format)


def to_channels_first(x: Tensor) -> Tensor:
    return _Convert.apply(x, x.dtype, torch.contiguous_format, CHANNELS_LAST[x.dim()])


def in_either_layout(weight: Tensor) -> Tensor:
    """A view of a weight that is both. Its gradient has NCHW's strides for the sides of 1."""
    return weight.flatten(1).view_as(weight)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, there: Any, back: Any) -> Tensor:
        ctx.dtype, ctx.back = x.dtype, back
        ctx.set_materialize_grads(False)
        return x.to(dtype, memory_format=there, copy=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if dy is None else dy.to(ctx.dtype, memory_format=ctx.back), None, None, None
