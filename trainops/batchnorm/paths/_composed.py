"""The two passes as differentiable torch ops: for traced calls on gloo, and exported programs.

They change no input. Running statistics are updated outside them, in plain torch, where a
compiler can see it. Exported programs name these ops, so their schemas are fixed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ..stages._activations import (
    IDENTITY,
    LINEAR,
    SILU,
    SILU_CURVE,
    Activation,
    activate,
    choose_gate,
)
from ..stages._settings import Settings
from . import _passes
from ._call import Call
from ._compiled import label_key, record


def run(call: Call) -> Tensor:
    arguments = call.x, call.residual, *as_released(call.settings()), call.group_name()
    key = label_key(call)
    y, moments = batch_norm(*arguments) if key is None else _labelled_batch_norm(*arguments, key)
    record(moments, call)
    return y


def group_of(name: str | None) -> ProcessGroup | None:
    return private.group_by_name(name) if name else None


def is_released(activation: Activation) -> bool:
    """Whether these ops can name it: SiLU, or else a slope below zero."""
    return activation.curve in (LINEAR, SILU_CURVE) and activation.ceiling is None


def with_released_activation(path: Callable[[Call], Tensor], call: Call) -> Tensor:
    """Any other runs after the op, as torch's own."""
    if is_released(activation := call.activation):
        return path(call)
    call.activation = IDENTITY
    return activate(path(call), activation)


def as_released(settings: Settings) -> tuple[Any, ...]:
    weight, bias, eps, activation = settings
    return weight, bias, eps, activation.curve == SILU_CURVE, activation.slope


def _activation(silu: bool, slope: float) -> Activation:
    return SILU if silu else Activation(LINEAR, slope)


@torch.library.custom_op("trainops::batch_norm", mutates_args=())
def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    slope: float,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:
    """(y, global moments)."""
    part = _passes.ForwardPart(x, residual, Settings(weight, bias, eps, _activation(silu, slope)))
    return _passes.forward([part], group_of(group_name))[0]


@torch.library.custom_op(
    "_trainops_passes::labelled_batch_norm",
    mutates_args=(),
    schema="(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool silu, "
    "float slope, str group_name, Tensor label_key) -> (Tensor, Tensor)",
)
def _labelled_batch_norm(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    weight, bias, eps, silu, slope, group_name, key = rest
    part = _passes.ForwardPart(x, residual, Settings(weight, bias, eps, _activation(silu, slope)))
    return _passes.forward([part], group_of(group_name), key)[0]


@batch_norm.register_fake
def fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(1 + 2 * x.shape[1], dtype=torch.float64)


@torch.library.custom_op("trainops::batch_norm_backward", mutates_args=())
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    slope: float,
    group_name: str | None,
    batch_statistics: bool,
) -> list[Tensor]:
    """dx, then dweight, dbias and dresidual for those of weight, bias and gate that are given."""
    part = _passes.BackwardPart(
        dy, x, gate, moments, Settings(weight, bias, eps, _activation(silu, slope))
    )
    with torch.no_grad():
        gradients = _passes.backward([part], group_of(group_name), batch_statistics)[0]
    return [gradient for gradient in gradients if gradient is not None]


@batch_norm_backward.register_fake
def fake_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    models = (x, weight, bias, None if gate is None else x)
    return [torch.empty_like(model) for model in models if model is not None]


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, bias, eps, silu, slope, exchange, *_ = inputs
    y, moments = output
    gate = choose_gate(y, residual, _activation(silu, slope))
    ctx.save_for_backward(x, gate, moments, weight, bias)
    ctx.mark_non_differentiable(moments)
    ctx.set_materialize_grads(False)
    ctx.options = (eps, silu, slope, exchange, True)
    ctx.has_residual = residual is not None


def differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, gate, moments, weight, bias = ctx.saved_tensors
    if dy is None:  # the other ranks still expect this one
        dy = torch.zeros_like(x)
    if torch.is_grad_enabled():
        eps, silu, slope, name, _ = ctx.options
        settings = Settings(weight, bias, eps, _activation(silu, slope))
        part = _passes.BackwardPart(dy, x, gate, moments, settings)
        dx, dweight, dbias, dresidual = _passes.backward([part], group_of(name))[0]
    else:
        present = batch_norm_backward(dy, x, gate, moments, weight, bias, *ctx.options)
        dx, dweight, dbias, dresidual = _passes.spread(present, weight, bias, gate)
    dresidual = (dy if gate is None else dresidual) if ctx.has_residual else None
    return dx, dresidual, dweight, dbias, *[None] * (len(ctx.needs_input_grad) - 4)


batch_norm.register_autograd(differentiate, setup_context=save)
_labelled_batch_norm.register_autograd(differentiate, setup_context=save)
_labelled_batch_norm.register_fake(fake_forward)
