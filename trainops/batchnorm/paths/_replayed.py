"""What a layer does differently in and before a graph that is replayed."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...runtime import _exchanges, _extension
from ...runtime import _torch_private as private
from ._exchange import group_at
from ._native import native_op

_pass_with_unused = [-2]
_thread = threading.local()
_NO_REPLAY, _RECORDING, _REPEATING = range(3)  # as in csrc/batchnorm/launcher.h


@contextmanager
def handing_over(
    handler: _exchanges.Handler, observer: _exchanges.Handler | None = None
) -> Iterator[None]:
    """Inside, `handler` gets this thread's exchanges in place of the other ranks.

    Given an `observer`, those through peer memory stay in their kernels. It is told of each, with
    what must be called before that kernel is replayed, and the row that it will receive.
    """
    _exchanges.set_handler(handler)
    _thread.observer = observer
    _tell_extension("set_replay", _REPEATING if observer is None else _RECORDING)
    try:
        yield
    finally:
        _exchanges.set_handler(None)
        _thread.observer = None
        _tell_extension("set_replay", _NO_REPLAY)


def is_repeated() -> bool:
    """Whether a checkpoint is running the forward again. A replay does so on copies."""
    return private.is_in_backward() and not _exchanges.is_handed_over()


def skip_unused() -> None:
    """A replayed graph sends an input no gradient. Autograd would not have gone on from there."""
    _pass_with_unused[0] = private.backward_id()
    _tell_extension("skip_unused", private.backward_id())


def skips_unused() -> bool:
    return _pass_with_unused[0] == private.backward_id()


def _tell_extension(name: str, value: int) -> None:
    if _extension.is_loaded("batchnorm"):
        native_op(name)(value)


_library = torch.library.Library("_trainops_passes", "FRAGMENT")
_library.define("hand_over(Tensor rows, int exchange, bool are_sums, bool is_inside) -> ()")


@torch.library.impl(_library, "hand_over", "CompositeImplicitAutograd")
def _(rows: Tensor, handle: int, are_sums: bool, is_inside: bool) -> None:
    def collective(own: Tensor, group: object) -> None:
        native_op("exchange")(own, handle, channels, are_sums)

    group, channels = group_at(handle), rows.shape[-1] // 2
    assert group is not None
    if is_inside:
        take = functools.partial(native_op("take_mailbox"), handle, rows.get_device())
        _thread.observer(take, group, (rows,))
    else:
        _exchanges.exchange(collective, group, rows)
