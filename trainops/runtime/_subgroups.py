"""Splits the default process group by a `group_size`, once for all layers."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import _torch_private as private

GroupSize = int | Literal["node", "world"]
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# For each size: the default group that was split, and this rank's part of it.
_parts: dict[GroupSize, tuple[ProcessGroup, ProcessGroup | None]] = {}


def check_size(size: GroupSize) -> None:
    if size not in ("node", "world") and (type(size) is not int or size < 1):
        raise ValueError(f"group_size must be a number of ranks, 'node' or 'world', not {size!r}.")


def default_group() -> ProcessGroup | None:
    """Dynamo guards only the first test, and that of torch 2.11 gets only the second right."""
    return dist.group.WORLD if dist.group.WORLD is not None and dist.is_initialized() else None


def own_subgroup(size: GroupSize) -> ProcessGroup | None:
    """None if this rank is alone. All ranks make their first call together."""
    return _parts[size][1] if default_group() is not None and _is_split(size) else None


@torch.compiler.assume_constant_result
def _is_split(size: GroupSize) -> bool:
    world = dist.group.WORLD
    if world is not None and (size not in _parts or _parts[size][0] is not world):
        _parts[size] = world, _split(world, size)
    return True


def _split(world: ProcessGroup, size: GroupSize) -> ProcessGroup | None:
    members = _members(world, size)
    if len(members) == world.size():
        return None
    if len(members) == 1 and size != "world":
        return world
    if "nccl" in dist.get_backend_config(world):
        require_launch_order()
    timeout = timedelta(seconds=private.timeout_of(world))
    return dist.new_subgroups_by_enumeration(members, timeout)[0]  # type: ignore[return-value]


def _members(world: ProcessGroup, size: GroupSize) -> list[list[int]]:
    ranks = list(range(world.size()))
    if size == "node":
        return _machines(world)
    if size == "world" or size >= len(ranks):
        return [ranks]
    if len(ranks) % size:
        raise ValueError(
            f"group_size={size} does not divide the {len(ranks)} ranks. Choose one that does, or "
            "'node'."
        )
    return [ranks[first : first + size] for first in range(0, len(ranks), size)]


def _machines(world: ProcessGroup) -> list[list[int]]:
    """Through the store, since NCCL would need the rank's device to be set already."""
    store, ranks = world.get_group_store(), range(world.size())
    store.set(f"trainops/node/{world.rank()}", f"{running_kernel()} {socket.gethostname()}")
    hosts = store.multi_get([f"trainops/node/{rank}" for rank in ranks])
    kernels = [host.split()[0] for host in hosts]  # for a container on each GPU
    for names in hosts, kernels:
        if len(set(names)) < len(ranks) or len(ranks) == 1:
            return [[r for r in ranks if names[r] == name] for name in dict.fromkeys(names)]
    raise ValueError(
        "group_size='node' would synchronise nothing, since each rank has a machine to itself. "
        "Give a number of ranks, or 1 to keep the statistics local."
    )


def require_launch_order() -> None:
    """NCCL reads the variable once, so setting it here could come too late, unnoticed."""
    if os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1" or torch.cuda.nccl.version() < (2, 26):
        raise RuntimeError(
            "with this group_size, SyncBN has an NCCL communicator beside DDP's, and the two can "
            "deadlock unless NCCL orders their launches. Start the job with "
            "NCCL_LAUNCH_ORDER_IMPLICIT=1, on NCCL 2.26 or later, or leave out group_size."
        )


def running_kernel() -> str:
    """Containers on different machines may have one host name, but never one of these."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
