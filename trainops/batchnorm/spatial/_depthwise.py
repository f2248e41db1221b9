"""Depthwise convolutions, with the layer before in their loads and moments in their stores."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime._convolutions import convolve
from . import _operand
from ._operand import Operand, as_operand, dense, kernels, new_image, with_values


class Options(NamedTuple):
    stride: int  # 1, or 2 without dilation
    padding: tuple[int, int]
    dilation: tuple[int, int]

    def sides(self, x: Tensor, size: int) -> list[int]:
        return [
            (side + 2 * pad - step * (size - 1) - 1) // self.stride + 1
            for side, pad, step in zip(x.shape[2:], self.padding, self.dilation, strict=True)
        ]


def depthwise(
    source: Tensor | Operand,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    feeds_a_layer: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output in `dtype`, as autocast makes it, and rows of its moments where they pay."""
    operand = as_operand(source)
    x, sides = operand.values, options.sides(operand.values, weight.shape[2])
    values = len(x) * x.shape[1] * sides[0] * sides[1]
    is_taken = _operand.has_kernels(x) and _operand.pitch_of(x) and min(sides) > 0
    if not (is_taken and _operand.is_worthwhile(values)):
        return convolve(operand.stored(), weight, bias, *options, x.shape[1]), None
    if x.dtype != dtype:
        operand = Operand(operand.stored().to(dtype))
    with_moments = feeds_a_layer and values * dtype.itemsize >= _operand.LARGE_BYTES
    bias = None if bias is None else bias.to(dtype).contiguous()
    x = dense(operand.values)
    return _Depthwise.apply(x, weight, bias, *operand[1:], options, with_moments)


class _Depthwise(torch.autograd.Function):
    """As in torch, backward reads autocast's copy of the weights, or else the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        affine: Tensor | None,
        activation: Any,
        options: Options,
        with_moments: bool,
    ) -> tuple[Tensor, Tensor | None]:
        y = new_image((*x.shape[:2], *options.sides(x, weight.shape[2])), x.dtype, x.device)
        taps = _as_taps(weight, x)
        operand = Operand(x, affine, activation)
        moments = kernels("depthwise").forward(y, operand, taps, bias, options, with_moments)
        ctx.save_for_backward(x, affine, weight if weight.dtype == x.dtype else taps)
        ctx.mark_non_differentiable(*[] if moments is None else [moments])
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.activation, ctx.options = weight, activation, options
        return y, moments

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, affine, taps), weight = ctx.saved_tensors, ctx.weight
        taps = _as_taps(taps.detach(), x) if weight.dtype == x.dtype else taps
        operand = Operand(dense(x), affine, ctx.activation)  # a hook may have changed its layout
        if _operand.needs_torch(dy):
            copy = with_values(weight, taps.permute(2, 0, 1)[:, None])
            (stride, padding, step), inputs = ctx.options, [operand.stored(), copy]
            dx, dweight = _operand.differentiate(
                lambda z, w: F.conv2d(z, w, None, stride, padding, step, len(w)), inputs, dy
            )
        else:
            dx, dweight = torch.empty_like(operand.values), weight.new_empty(weight.shape)
            if weight.is_contiguous():  # DDP wants it to share the stride of the side of 1
                dweight = dweight.as_strided(weight.shape, weight.stride())
            kernels("depthwise").backward(dx, dweight, dense(dy), operand, taps, ctx.options)
        dbias = dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return dx, dweight, dbias, None, None, None, None


def _as_taps(weight: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(*weight.shape[2:], len(weight)).copy_(weight[:, 0].permute(1, 2, 0))
