"""A call with a mask: padding counts for nothing, whatever it holds, and comes out as zero.

The stages take the mask with a linear activation. A residual or a curve runs after them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime._dtypes import wide
from ..stages._activations import IDENTITY, LINEAR, Activation, activate
from ..stages._arithmetic import without_padding
from ..stages._settings import Settings
from . import _compiled, _composed, _differentiable, _eval, _passes
from ._call import Call


def run(train: Callable[[Call], Tensor], call: Call) -> Tensor:
    if not call.batch_statistics:
        return _evaluate(call)
    residual, activation = call.residual, call.activation
    if residual is None and activation.curve == LINEAR and activation.ceiling is None:
        return train(call)
    call.residual, call.activation = None, IDENTITY
    if residual is None:
        return activate(train(call), activation)
    dtype, call.x = call.x.dtype, call.x.to(wide(call.x.dtype))  # the sum is rounded only once
    return activate(train(call) + without_padding(residual, call.mask), activation).to(dtype)


def _evaluate(call: Call) -> Tensor:
    if call.running[0] is None:
        return _differentiable.run(call)
    # For the parameters' gradients. In an exported graph it would keep the layer from folding.
    if torch.is_grad_enabled() and not (_compiled.is_exporting() or torch.jit.is_tracing()):
        call.x = without_padding(call.x, call.mask)
        if call.residual is not None:
            call.residual = without_padding(call.residual, call.mask)
    return without_padding(_eval.run(call), call.mask)


def traced(call: Call) -> Tensor:
    options = call.weight, call.bias, call.eps, call.activation.slope, call.group_name()
    y, moments = masked_batch_norm(call.x, call.mask, *options)
    _compiled.record(moments, call)
    return y


@torch.library.custom_op("trainops::masked_batch_norm", mutates_args=())
def masked_batch_norm(
    x: Tensor,
    mask: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    slope: float,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:
    """(y, global moments)."""
    part = _passes.ForwardPart(
        x, None, Settings(weight, bias, eps, Activation(LINEAR, slope)), mask
    )
    return _passes.forward([part], _composed.group_of(group_name))[0]


@torch.library.custom_op("trainops::masked_batch_norm_backward", mutates_args=())
def masked_batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    mask: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    slope: float,
    group_name: str | None,
) -> list[Tensor]:
    """dx, then dweight and dbias for those that are given."""
    part = _part(dy, x, mask, moments, weight, bias, eps, slope)
    return [g for g in _passes.backward([part], _composed.group_of(group_name))[0] if g is not None]


def _part(dy: Tensor, x: Tensor, mask: Tensor, moments: Tensor, *rest: Any) -> _passes.BackwardPart:
    weight, bias, eps, slope = rest
    settings = Settings(weight, bias, eps, Activation(LINEAR, slope))
    return _passes.BackwardPart(dy, x, None, moments, settings, mask)


masked_batch_norm.register_fake(_composed.fake_forward)


@masked_batch_norm_backward.register_fake
def _(dy: Tensor, x: Tensor, mask: Tensor, *rest: Any) -> list[Tensor]:
    return _composed.fake_backward(dy, x, None, *rest)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1], *inputs[2:4])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved, (*options, name) = ctx.saved_tensors, ctx.options
    if torch.is_grad_enabled():
        found: Any = _passes.backward([_part(dy, *saved, *options)], _composed.group_of(name))[0]
    else:
        present = masked_batch_norm_backward(dy, *saved, *ctx.options)
        found = _passes.spread(present, saved[3], saved[4], None)
    return found.dx, None, found.dweight, found.dbias, None, None, None


masked_batch_norm.register_autograd(_differentiate, setup_context=_save)
