"""Opens a group's exchange in the extension: peer memory, or the group's NCCL communicator.

Without either, the stages exchange through the process group.
"""

import functools
import os
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ...runtime import _extension
from ...runtime import _torch_private as private
from ...runtime._watchdog import watch
from ._call import Call
from ._labels import Label, label_of
from ._native import native_op
from ._peers import choose
from ._sites import site_of

NO_EXCHANGE = 0
_DESTROYED = "SyncBN's process group has been destroyed. Set its process_group to a live one."

# By the group's id and the device. A WeakKeyDictionary is several times slower to read.
_handles: dict[tuple[int, int], int | None] = {}
_groups: dict[int, weakref.ref[ProcessGroup]] = {}  # by handle
_ways: dict[str, str] = {}  # by the group's name
_GRACE = 10  # seconds after the watchdog's time-out, at which a kernel ends its wait by itself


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
        _ways[group.group_name] = "torch.distributed, since the group has no NCCL"
        return None
    with torch.cuda.device(device):
        # Creates the communicator. Every rank does so, whichever path it takes afterwards.
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        nccl, cause = _open_nccl(group, device) if has_kernels else (None, "there are no kernels")
        if nccl is not None:
            _groups[nccl] = weakref.ref(group)
            waited = functools.partial(native_op("waited"), nccl)
            watch([group], device, waited, lambda: "SyncBN's exchange")
        peer, reason = choose(group, nccl, device)
    if peer is None:
        _ways[group.group_name] = (
            f"NCCL, since {reason}" if nccl else f"torch.distributed, since {cause}"
        )
        return nccl
    _groups[peer], _ways[group.group_name] = weakref.ref(group), f"peer memory, since {reason}"
    _watch_mailbox(peer, group, device)
    return peer


def _open_nccl(group: ProcessGroup, device: torch.device) -> tuple[int | None, str]:
    """The handle, or why there is none."""
    if os.environ.get("TRAINOPS_DIRECT_NCCL") == "0":
        return None, "TRAINOPS_DIRECT_NCCL=0 asks for it"
    communicator = private.communicator(group, device)
    if handle := communicator and native_op("open_exchange")(communicator, group.group_name):
        return handle, ""
    warnings.warn(
        "SyncBN cannot reach this group's NCCL communicator and uses torch.distributed, which "
        "costs more host time. TORCH_DISTRIBUTED_DEBUG=DETAIL, a group that is lazy or can be "
        "reconfigured, and a statically linked NCCL all hide it. Set TRAINOPS_DIRECT_NCCL=0 to "
        "accept this.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None, "the group hides its NCCL communicator"


def _watch_mailbox(handle: int, group: ProcessGroup, device: torch.device) -> None:
    def waited() -> float:
        native_op("limit_waits")(handle, private.timeout_of(group, device) + _GRACE)
        if private.has_failed(group, device):
            native_op("stop_waits")(handle)
        return native_op("waited")(handle)

    def awaited() -> str:
        layer, rank = native_op("awaited")(handle)
        return f"rank {dist.get_global_rank(group, rank)} in {layer}"

    waited()
    watch([group], device, waited, awaited)


def describe_way(group: str) -> str:
    """Of a group, by name, that has exchanged."""
    way = _ways.get(group, "torch.distributed, since the layers are not on a GPU")
    return f"Statistics travel through {way}."


def mailbox_for(call: Call) -> int | None:
    """For stages that Python composes. If other ranks use their mailboxes, they must too."""
    handle = handle_for(call)
    return handle if handle and native_op("has_mailbox")(handle) else None


@functools.cache
def _labelled(handle: int, label: Label) -> int:
    """The same exchange, whose kernels also check that all ranks are at this layer."""
    own = native_op("label_exchange")(handle, label.tag, label.mismatch(), label.title())
    _groups[own] = _groups[handle]
    return own


def group_at(handle: int) -> ProcessGroup | None:
    return _groups[handle]() if handle else None


def close_exchanges(group: ProcessGroup) -> None:
    """Autograd nodes keep a handle, and must not reach a freed communicator."""
    _ways.pop(group.group_name, None)
    for handle, reference in list(_groups.items()):
        if reference() is group:
            native_op("close_exchange")(handle)


def stop_exchanges(group: ProcessGroup) -> None:
    """As an aborted communicator does. After a shutdown, what is queued runs to its end."""
    for handle, reference in list(_groups.items()):
        if reference() is group and native_op("has_mailbox")(handle):
            native_op("stop_waits")(handle)
