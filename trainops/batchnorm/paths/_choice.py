"""Which path runs a call: whole, or in two halves with fusion between them."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ..stages._settings import check_count, is_untraced
from . import (
    _compiled,
    _composed,
    _debug,
    _differentiable,
    _eval,
    _halves,
    _masked,
    _native,
    _replicas,
)
from ._call import NO_UPDATE, Begun, Call

Result = TypeVar("Result", Tensor, Begun)


def run(call: Call) -> Tensor:
    if call.mask is not None:
        return _masked.run(_train, call)
    return _train(call) if call.batch_statistics else _eval.run(call)


def _train(call: Call) -> Tensor:
    if _replicas.serves(call):
        return _composed.with_released_activation(_replicas.run, call)
    return _training(_whole, call)


def _whole(call: Call) -> Tensor:
    if (handle := _native.handle_for(call)) is not None:
        return _native.run(call, handle)
    if is_untraced(call.x):
        return _halves.ComposedBegun(call).finish(call.residual, call.activation, None)
    if private.is_in_torch_func():
        return _differentiable.run(call)
    if call.mask is not None:
        return _masked.traced(call)
    if (handle := _compiled.handle_for(call)) is not None:
        return _compiled.run(call, handle)
    return _composed.with_released_activation(_composed.run, call)


def can_begin(call: Call) -> bool:
    """In eval mode on a CPU, fusion would gain nothing."""
    return not _replicas.serves(call) and (call.batch_statistics or call.x.is_cuda)


def begin(call: Call) -> Begun:
    return _training(_first_half, call) if call.batch_statistics else _eval.EvalBegun(call)


def _first_half(call: Call) -> Begun:
    if (handle := _native.handle_for(call)) is not None:
        return _native.begin(call, handle)
    return _halves.ComposedBegun(call)


def is_native(call: Call) -> bool:
    return (
        call.batch_statistics
        and not _replicas.serves(call)
        and _native.handle_for(call) is not None
    )


def _training(path: Callable[[Call], Result], call: Call) -> Result:
    if call.x.numel() == call.x.shape[1] and (call.group is None or call.group.size() == 1):
        check_count(1)
    if not torch.compiler.is_compiling():
        if private.is_in_backward():  # activation checkpointing is repeating the forward
            call.running = NO_UPDATE
        if _debug.enabled and call.group is not None:
            return _debug.checked(path, call, call.group)
    return path(call)
