"""What a layer does differently in and before a graph that is replayed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...runtime import _exchanges, _extension
from ...runtime import _torch_private as private
from ._nccl import group_at, native_op

_pass_with_unused = [-2]


@contextmanager
def handing_over(handler: _exchanges.Handler) -> Iterator[None]:
    """Inside, `handler` gets this thread's exchanges in place of the other ranks."""
    _exchanges.set_handler(handler)
    _tell_extension("hand_over", True)
    try:
        yield
    finally:
        _exchanges.set_handler(None)
        _tell_extension("hand_over", False)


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
_library.define("hand_over(Tensor rows, int exchange, int channels, bool gathers) -> ()")


@torch.library.impl(_library, "hand_over", "CompositeImplicitAutograd")
def _(rows: Tensor, handle: int, channels: int, gathers: bool) -> None:
    def collective(own: Tensor, group: object) -> None:
        native_op("exchange")(own, handle, channels, gathers)

    group = group_at(handle)
    assert group is not None
    _exchanges.exchange(collective, group, rows)
