"""Which of the three ways runs a call."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._dtypes import wide
from ..stages._activations import IDENTITY, LINEAR, activate, for_channels
from ..stages._arithmetic import without_padding
from ..stages._checks import check_count, is_untraced
from . import _debug, _nodes, _ops, _plain
from ._call import NO_UPDATE, Call
from ._exchange import exchange_handle, group_of, handle_for
from ._replayed import is_repeated
from ._sites import note_outcome

Result = TypeVar("Result", Tensor, _nodes.Statistics)


def normalise(call: Call) -> Tensor:
    note_outcome(call)
    if call.activation.slopes is not None:
        call = call._replace(activation=for_channels(call.activation, call.x.shape[1]))
    if not call.batch_statistics:
        return _evaluate(call)
    return train(call) if call.mask is None else masked(call, train)


def train(call: Call) -> Tensor:
    if is_untraced(call.x):
        handle = handle_for(call)
        return _eagerly(_ops.run if handle is None else _nodes.run, call, handle)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return _plain.exported(call)
    return _plain.run(call) if private.is_in_torch_func() else _ops.run(call)


def collect_statistics(call: Call) -> _nodes.Statistics | None:
    """The first half of a call, if the C++ nodes run it."""
    if not (call.batch_statistics and is_untraced(call.x)) or (handle := handle_for(call)) is None:
        return None
    return _eagerly(_nodes.collect_statistics, call, handle)


def has_all_kernels(call: Call) -> bool:
    """Whether the extension runs the whole call. Only then can it take what comes before."""
    return call.batch_statistics and exchange_handle(group_of(call.group), call.x) is not None


def _eagerly(way: Callable[..., Result], call: Call, handle: int | None) -> Result:
    if handle is not None and call.x.numel() == call.x.shape[1]:
        check_count(1 if call.group is None else group_of(call.group).size())
    if is_repeated():
        call = call._replace(running=NO_UPDATE)
    arguments = (call,) if handle is None else (call, handle)
    if _debug.enabled and call.group is not None:
        return _debug.checked(lambda: way(*arguments), call)
    return way(*arguments)


def masked(call: Call, run: Callable[[Call], Tensor]) -> Tensor:
    """The stages take a mask with a linear activation. A residual or a curve runs after them."""
    residual, activation = call.residual, call.activation
    if residual is None and activation.curve == LINEAR and activation.ceiling is None:
        return run(call)
    bare = call._replace(residual=None, activation=IDENTITY)
    if residual is None:
        return activate(run(bare), activation)
    z = run(bare._replace(x=call.x.to(wide(call.x.dtype))))  # the sum is rounded only once
    return activate(z + without_padding(residual, call.mask), activation).to(call.x.dtype)


def _evaluate(call: Call) -> Tensor:
    if (mask := call.mask) is not None:
        if call.running.mean is None:
            return _plain.run(call)
        # For the parameters' gradients. In an exported graph it would keep the layer from folding.
        if torch.is_grad_enabled() and not (
            torch.compiler.is_exporting() or torch.jit.is_tracing()
        ):
            x, z = (t if t is None else without_padding(t, mask) for t in (call.x, call.residual))
            call = call._replace(x=x, residual=z)  # type: ignore[arg-type]
        return without_padding(_evaluate(call._replace(mask=None)), mask)
    is_eager = is_untraced(call.x)
    if is_eager and call.running.mean is not None and (handle := handle_for(call)) is not None:
        return _nodes.run(call, handle)
    is_traced = not is_eager and (torch.compiler.is_compiling() or private.is_traced(call.x))
    return _plain.standard_ops(call) if is_traced else _plain.rounded_once(call)
