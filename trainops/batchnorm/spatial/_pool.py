"""Max and average pools over small windows."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _operand
from ._operand import Operand, as_operand, kernels, new_image, pitch_of, readable


class Window(NamedTuple):
    """With a number for each side. An average counts the padding, and has no `ceil_mode`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool
    is_max: bool

    def over(self, x: Tensor) -> Tensor:
        functions = (F.max_pool2d, F.max_pool3d) if self.is_max else (F.avg_pool2d, F.avg_pool3d)
        function: Any = functions[len(self.size) - 2]
        return function(x, *self[:3], ceil_mode=self.ceil_mode)

    def sides(self, x: Tensor) -> list[int]:
        """The last window begins before the padding does."""
        return [
            min((side + 2 * pad - size + self.ceil_mode * (step - 1)), side + pad - 1) // step + 1
            for side, size, step, pad in zip(x.shape[2:], *self[:3], strict=True)
        ]


def pool(source: Tensor | Operand, window: Window) -> Tensor:
    operand = as_operand(source)
    x = operand.values
    is_taken = _operand.has_kernels(x) and x.shape[1] > 1 and pitch_of(x)
    if is_taken and _operand.is_worthwhile(x.numel()) and min(window.sides(x)) > 0:
        return _Pool.apply(x, operand.affine, operand.activation, window)
    return window.over(operand.stored())


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: Any, activation: Any, window: Window) -> Tensor:
        y = new_image((*x.shape[:2], *window.sides(x)), x.dtype, x.device)
        places = torch.empty_like(y, dtype=torch.uint8) if window.is_max else None
        kernels("pool").pool(y, Operand(x, affine, activation), places, window[:3])
        ctx.save_for_backward(places)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.window = x.shape, window
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        dx, (places,) = None, ctx.saved_tensors
        if dy is not None and _operand.needs_torch(dy):
            dx = _plain_gradient(dy, places, ctx.shape, ctx.window)
        elif dy is not None:
            dx = new_image(ctx.shape, dy.dtype, dy.device)
            places = None if places is None else _operand.dense(places)
            kernels("pool").unpool(dx, readable(dy), places, ctx.window[:3])
        return dx, None, None, None


def _plain_gradient(dy: Tensor, places: Tensor | None, shape: torch.Size, window: Window) -> Tensor:
    x = torch.zeros(shape, device=dy.device)
    if places is None:
        return _operand.differentiate(window.over, [x], dy.float())[0].to(dy.dtype)
    index, taps, pitch = 0, places.long(), 1
    for side in range(-1, 1 - len(shape), -1):
        size, stride, padding = (each[side] for each in window[:3])
        starts = torch.arange(dy.shape[side], device=dy.device) * stride - padding
        index += (starts.view(-1, *[1] * (-1 - side)) + taps % size) * pitch  # type: ignore[assignment]
        taps, pitch = taps // size, pitch * shape[side]
    flat = index.reshape(*shape[:2], -1)  # type: ignore[attr-defined]
    return (
        x.flatten(2).scatter_add(2, flat, dy.reshape(flat.shape).float()).view(shape).to(dy.dtype)
    )
