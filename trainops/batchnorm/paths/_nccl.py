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

NO_EXCHANGE = 0

# By the group's id and the device. A WeakKeyDictionary is several times slower to read.
_handles: dict[tuple[int, int], int | None] = {}


@functools.cache
def native_op(name: str) -> Callable[..., Any]:
    return private.bare_op(getattr(torch.ops._trainops_batchnorm, name).default)


def exchange_handle(group: ProcessGroup | None, x: torch.Tensor) -> int | None:
    """What the extension needs to run a whole pass on x by itself, or None if it cannot."""
    if not x.is_cuda:
        return None
    if group is None:
        return NO_EXCHANGE if _extension.available("batchnorm") else None
    if not private.is_alive(group):
        raise RuntimeError(
            "SyncBN's process group has been destroyed. Set its process_group to a live one."
        )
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
        communicator, timeout = private.communicator_and_timeout(group, device)
        handle = communicator and torch.ops._trainops_batchnorm.open_exchange(
            communicator, group.rank(), group.size(), timeout
        )
    if not handle:
        warnings.warn(
            "SyncBN cannot reach this group's NCCL communicator and uses torch.distributed, which "
            "costs more host time. TORCH_DISTRIBUTED_DEBUG=DETAIL and a statically linked NCCL "
            "both hide it. Set TRAINOPS_DIRECT_NCCL=0 to accept this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return handle or None
