"""What the kernels read, and when they are taken."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._triton import triton_runs
from ..stages._activations import HARDSWISH, IDENTITY, LINEAR, SILU_CURVE, Activation
from ..stages._checks import is_untraced

MODES = "same", "nearest", "nearest-exact", "linear", "aligned"
HALVES = torch.float16, torch.bfloat16
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Below this any kernel takes as long as its launch, and torch's cost the host less.
FEWEST_VALUES = 1 << 17
# From here on, a pass over a tensor takes longer than the small kernel that stands in for it.
LARGE_BYTES = 16 << 20


class Operand(NamedTuple):
    """A tensor. With `affine`, a deferred layer's output, which is never stored.

    `values` then has the layer's place in autograd, and holds the layer's input x. The output is
    `activation((x - affine[0]) * affine[1] + affine[2])`.
    """

    values: Tensor
    affine: Tensor | None = None
    activation: Activation = IDENTITY

    def stored(self) -> Tensor:
        """For torch's own ops."""
        if self.affine is None:
            return self.values
        y = torch.empty_like(self.values)
        kernels("resize").write_sum(y, [self], [0], False)
        return with_values(self.values, y)


def as_operand(x: Tensor | Operand) -> Operand:
    return x if isinstance(x, Operand) else Operand(x)


def can_be_deferred(activation: Activation) -> bool:
    return activation.curve in (LINEAR, SILU_CURVE, HARDSWISH) and not activation.comes_first


@functools.cache
def kernels(name: str) -> Any:
    return importlib.import_module(f"{__package__}.kernels._{name}")


def has_kernels(x: Tensor) -> bool:
    is_known = x.dtype in (*HALVES, torch.float32) and x.dim() in CHANNELS_LAST
    return is_known and is_untraced(x) and x.numel() > 0 and fits(x) and runs_on(x)


def runs_on(x: Tensor) -> bool:
    return x.is_cuda and _is_supported(x.device)


@functools.cache
def _is_supported(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0) and triton_runs()


def fits(x: Tensor) -> bool:
    """Whether 32 bits reach all of it, and a program's rows beyond its end."""
    return max(x.numel(), len(x) * x.stride(0)) < (1 << 31) - (1 << 20)


def is_worthwhile(values: int) -> bool:
    return FEWEST_VALUES <= values < (1 << 31) - (1 << 20)


def pitch_of(x: Tensor) -> int:
    """From one pixel to the next, if x is channels-last or a slice of such channels. Else 0."""
    shape, strides, pitch, pixels = x.shape, x.stride(), 0, 1
    for side in *range(len(shape) - 1, 1, -1), 0:
        if shape[side] > 1:
            pitch = pitch or strides[side]
            if strides[side] != pitch * pixels or pitch < shape[1]:
                return 0
            pixels *= shape[side]
    return (pitch or shape[1]) if strides[1] == 1 or shape[1] == 1 else 0


def dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=CHANNELS_LAST[x.dim()])


def readable(x: Tensor) -> Tensor:
    return x if pitch_of(x) and fits(x) else dense(x)


def new_image(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=CHANNELS_LAST[len(shape)])


def needs_torch(dy: Tensor) -> bool:
    """In a backward that is differentiated, batched, or given a zero with no memory."""
    return torch.is_grad_enabled() or not (is_untraced(dy) and private.has_storage(dy))


def differentiate(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Any:
    """The gradients of a function in plain torch. No node that is older than the inputs runs."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        own = [x.view_as(x).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*own), own, dy, create_graph=create_graph)


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None]:
        return dy, None


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """`values`, whose gradient goes to x."""
    return _WithValues.apply(x, [values])
