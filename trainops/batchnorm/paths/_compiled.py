"""The two passes as ops that the extension implements, with all that it can fuse.

They take an exchange handle, which holds only in this process: torch.export must not see them.
Each returns those of its tensors that exist, since an op cannot return None.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ..stages import _arithmetic
from ..stages._activations import IDENTITY, LINEAR, Activation, choose_gate
from ..stages._pool import Pool, max_pool
from ..stages._settings import check_count
from ._call import Call
from ._nccl import NO_EXCHANGE, exchange_handle

SETTINGS = (
    "Tensor? convolution_weight, Tensor? convolution_bias, Tensor? weight, Tensor? bias, "
    "float eps, int curve, float slope, float? ceiling, bool comes_first, Tensor? slopes, "
    "int[]? window, int exchange"
)
_library = torch.library.Library("_trainops_passes", "DEF")
# (y, moments, what backward needs beside them)
_library.define(f"forward(Tensor x, Tensor? residual, {SETTINGS}, int fusion) -> Tensor[]")
# The gradients of (x, the convolution's two, weight, bias, slopes, the activation's input)
_library.define(
    f"backward(Tensor dy, Tensor x, Tensor? gate, Tensor moments, Tensor[] kept, {SETTINGS}, "
    "bool batch_statistics) -> Tensor[]"
)
FORWARD = torch.ops._trainops_passes.forward.default
BACKWARD = torch.ops._trainops_passes.backward.default


class Arguments(NamedTuple):
    """Those of FORWARD."""

    x: Any
    residual: Any
    convolution_weight: Any
    convolution_bias: Any
    weight: Any
    bias: Any
    eps: float
    curve: int
    slope: float
    ceiling: float | None
    comes_first: bool
    slopes: Any
    window: Any
    exchange: int
    fusion: int  # how much the compiler's pass may fuse into it

    def activation(self) -> Activation:
        return Activation(self.curve, self.slope, self.ceiling, self.comes_first, self.slopes)

    def learned(self) -> tuple[Any, ...]:
        return self.convolution_weight, self.convolution_bias, self.weight, self.bias, self.slopes


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asks outside the trace: in it, torch 2.11 also says so under torch.compile."""
    return torch.compiler.is_exporting()


def is_compiling_to_run() -> bool:
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


@torch.compiler.assume_constant_result
def _handle_while_tracing(group_name: str | None, device: torch.device) -> int | None:
    if device.type == "cpu" and group_name is None:
        return NO_EXCHANGE
    group = private.group_by_name(group_name) if group_name else None
    return exchange_handle(group, torch.empty(0, device=device))


def handle_for(call: Call) -> int | None:
    """The exchange handle, if torch.compile is tracing a call that these ops can run."""
    return (
        _handle_while_tracing(call.group_name(), call.x.device) if is_compiling_to_run() else None
    )


def run(call: Call, handle: int) -> Tensor:
    settings = None, None, call.weight, call.bias, call.eps, *call.activation, None
    results = FORWARD(call.x, call.residual, *settings, handle, call.layer._fusion_level())
    record(results[1], call)
    return results[0]


def record(moments: Tensor, call: Call) -> None:
    """Updates the buffers. A checkpoint around a compiled graph runs it again, in backward."""
    if is_compiling_to_run() and call.running[0] is not None:
        moments = moments * torch.ops._trainops_passes.is_first_run(moments.device)
    _arithmetic.update_running(moments, *call.running)


@torch.library.custom_op("_trainops_passes::is_first_run", mutates_args=())
def _is_first_run(device: torch.device) -> Tensor:
    """It takes no tensor, so that the compiler merges all of a graph's calls into one."""
    return torch.full((), not private.is_in_backward(), device=device)


@_is_first_run.register_fake
def _(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.bool, device=device)


def kept_bytes(outputs: int, inputs: int) -> int:
    return 6 * (inputs + 2) * outputs + 6 * inputs


@torch.library.register_fake(FORWARD, lib=_library)
def _(*arguments: Any) -> list[Tensor]:
    a = Arguments(*arguments)
    x, last = a.x, torch.channels_last
    channels = x.shape[1] if a.convolution_weight is None else len(a.convolution_weight)
    moments = x.new_empty(1 + 2 * channels, dtype=torch.float64)
    if a.convolution_weight is not None:
        shape = x.shape[0], channels, *x.shape[2:]
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=last)
        kept = [x.new_empty(kept_bytes(channels, x.shape[1]), dtype=torch.uint8)]
        if a.curve == LINEAR and not a.activation().is_identity():
            mask = x.numel() // x.shape[1], (channels + 31) // 32 * 4
            kept.append(x.new_empty(mask, dtype=torch.uint8))
        return [y, moments, *kept]
    if a.window is None:
        return [torch.empty_like(x), moments]
    layout = torch.contiguous_format if x.is_contiguous() else last
    y = torch.empty_like(max_pool(x, Pool(*a.window)), memory_format=layout)
    return [y, moments, torch.empty_like(y), torch.empty_like(y, dtype=torch.uint8)]


@torch.library.register_fake(BACKWARD, lib=_library)
def _(dy: Tensor, x: Tensor, gate: Any, moments: Tensor, kept: Any, *rest: Any) -> list[Tensor]:
    a = Arguments(x, None, *rest)
    learned = [tensor.new_empty(tensor.shape) for tensor in a.learned() if tensor is not None]
    if a.convolution_weight is None:
        return [torch.empty_like(x), *learned, *([] if gate is None else [torch.empty_like(x)])]
    dx, g = (torch.empty_like(like, memory_format=torch.channels_last) for like in (x, dy))
    return [dx, *learned, *[g] * (len(kept) - 1)]


@torch.library.impl(_library, "forward", "CPU")
def _(*arguments: Any) -> list[Tensor]:
    a = Arguments(*arguments)
    check_count(a.x.numel() // a.x.shape[1])
    rows = _arithmetic.collect_moments(a.x)[None]
    return [
        *_arithmetic.transform(
            a.x, None, a.residual, rows, a.weight, a.bias, a.eps, *a.activation()
        )
    ]


@torch.library.impl(_library, "backward", "CPU")
def _(dy: Tensor, x: Tensor, gate: Any, moments: Tensor, _: Any, *rest: Any) -> list[Tensor]:
    a = Arguments(x, None, *rest)
    affine, activation = (a.weight, a.bias, a.eps), a.activation()
    sums, *others, g = _arithmetic.collect_gradient_sums(
        dy, x, None, gate, moments, *affine, *activation
    )
    dy, activation = (dy, activation) if g is None else (g, IDENTITY)
    dx = _arithmetic.input_gradient(dy, x, None, moments, sums, *affine, *activation)
    return [tensor for tensor in (dx, *others, g) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, (y, moments, *kept) = Arguments(*inputs), output
    gate = choose_gate(y, a.residual, a.activation()) if a.convolution_weight is None else None
    ctx.save_for_backward(a.x, gate, moments, *a.learned(), *kept)
    ctx.mark_non_differentiable(moments, *kept)
    ctx.options = a.eps, a.curve, a.slope, a.ceiling, a.comes_first
    ctx.window, ctx.exchange, ctx.has_residual = a.window, a.exchange, a.residual is not None


def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "a compiled SyncBN has no double backward (create_graph=True). Leave that part of the "
            "model out of torch.compile."
        )
    x, gate, moments, *rest = ctx.saved_tensors
    (*learned, slopes), kept, dy = rest[:5], rest[5:], upstream[0]
    settings = *learned, *ctx.options, slopes, ctx.window, ctx.exchange
    dx, *present = BACKWARD(dy, x, gate, moments, kept, *settings, True)
    *gradients, dslopes = [None if t is None else present.pop(0) for t in rest[:5]]
    if (matrix := learned[0]) is not None and matrix.is_contiguous():
        # DDP wants the gradient to share the strides of the weight's sides of 1.
        gradients[0] = gradients[0].as_strided(matrix.shape, matrix.stride())  # type: ignore[union-attr]
    dresidual = (present[0] if present else dy) if ctx.has_residual else None
    return dx, dresidual, *gradients, *[None] * 5, dslopes, None, None, None


torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save, lib=_library)
