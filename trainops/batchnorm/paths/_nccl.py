"""Hands a process group's NCCL communicator to the extension."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ...runtime import _extension
from ...runtime import _torch_private as private
from ...runtime._watchdog import watch
from ._call import Call
from ._labels import Label, label_of
from ._sites import site_of

NO_EXCHANGE = 0
_DESTROYED = "SyncBN's process group has been destroyed. Set its process_group to a live one."

# By the group's id and the device. A WeakKeyDictionary is several times slower to read.
_handles: dict[tuple[int, int], int | None] = {}
_groups: dict[int, weakref.ref[ProcessGroup]] = {}  # by handle


@functools.cache
def native_op(name: str) -> Callable[..., Any]:
    return private.bare_op(getattr(torch.ops._trainops_batchnorm, name).default)


def group_of(name: str | None) -> Any:
    try:
        return None if name is None else private.group_by_name(name)
    except RuntimeError:
        raise RuntimeError(_DESTROYED) from None


def handle_for(call: Call) -> int | None:
    if call.group is None:
        return exchange_handle(None, call.x)
    group, site = group_of(call.group), site_of(call.key)
    if site is not None and (layer := site.layer()) is not None and layer._group.is_destroyed():
        raise RuntimeError(_DESTROYED)  # and a new group has taken its name
    handle = exchange_handle(group, call.x)
    return handle and _labelled(handle, label_of(call.key))


def exchange_handle(group: ProcessGroup | None, x: torch.Tensor) -> int | None:
    """What the extension needs to run a whole pass on x by itself, or None if it cannot.

    A group's first call is a collective, so ranks that will take another path must make it too.
    """
    if not x.is_cuda:
        return None
    if group is None:
        return NO_EXCHANGE if _extension.available("batchnorm") else None
    key = id(group), x.get_device()
    if key not in _handles:
        _handles[key] = _open(group, x.device)
        weakref.finalize(group, _handles.pop, key)
    return _handles[key]


def _open(group: ProcessGroup, device: torch.device) -> int | None:
    has_kernels = _extension.available("batchnorm")
    if "nccl" not in dist.get_backend_config(group):
        return None
    with torch.cuda.device(device):
        # Creates the communicator. Every rank does so, whichever path it takes afterwards.
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        if not has_kernels or os.environ.get("TRAINOPS_DIRECT_NCCL") == "0":
            return None
        communicator = private.communicator(group, device)
        handle = communicator and native_op("open_exchange")(communicator, group.group_name)
    if not handle:
        warnings.warn(
            "SyncBN cannot reach this group's NCCL communicator and uses torch.distributed, which "
            "costs more host time. TORCH_DISTRIBUTED_DEBUG=DETAIL, a group that is lazy or can be "
            "reconfigured, and a statically linked NCCL all hide it. Set TRAINOPS_DIRECT_NCCL=0 to "
            "accept this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    _groups[handle] = weakref.ref(group)
    watch([group], device, functools.partial(native_op("waited"), handle), "SyncBN's exchange")
    return handle


@functools.cache
def _labelled(handle: int, label: Label) -> int:
    """The same exchange, whose kernels also check that all ranks are at this layer."""
    own = native_op("label_exchange")(handle, label.tag, label.mismatch())
    _groups[own] = _groups[handle]
    return own


def group_at(handle: int) -> ProcessGroup | None:
    return _groups[handle]() if handle else None


def close_exchanges(group: ProcessGroup) -> None:
    """Autograd nodes keep a handle, and must not reach a freed communicator."""
    for handle, reference in list(_groups.items()):
        if reference() is group:
            native_op("close_exchange")(handle)
