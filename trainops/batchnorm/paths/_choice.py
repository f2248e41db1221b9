"""Which path runs a call."""

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ..stages._settings import check_count
from . import _compiled, _composed, _debug, _eval, _native, _replicas
from ._call import NO_UPDATE, Call


def run(call: Call) -> Tensor:
    if not call.batch_statistics:
        return _eval.run(call)
    if _replicas.serves(call):
        return _replicas.run(call)
    if not torch.compiler.is_compiling():
        if private.is_in_backward():  # activation checkpointing is repeating the forward
            call.running = NO_UPDATE
        if _debug.enabled and call.group is not None:
            return _debug.checked(_train, call, call.group)
    return _train(call)


def _train(call: Call) -> Tensor:
    if call.x.numel() == call.x.shape[1] and (call.group is None or call.group.size() == 1):
        check_count(1)
    if (handle := _native.handle_for(call)) is not None:
        return _native.run(call, handle)
    if (handle := _compiled.handle_for(call)) is not None:
        return _compiled.run(call, handle)
    return _composed.run(call)
