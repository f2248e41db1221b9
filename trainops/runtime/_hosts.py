"""Exchanges between the ranks' hosts, which never queue behind the work of a GPU."""

import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

_CONNECT_TIMEOUT = timedelta(seconds=30)
_ARRIVAL_SECONDS = 120.0
_twins: WeakKeyDictionary[ProcessGroup, Any] = WeakKeyDictionary()


def largest(value: int, group: ProcessGroup, device: torch.device) -> int:
    """The maximum over the ranks. NCCL would run it after all that the group has queued."""
    if group not in _twins:
        has_cpu = "cpu:" in dist.get_backend_config(group)
        _twins[group] = None if has_cpu else _gloo_twin(group, device)
    if (twin := _twins[group]) is None or twin is False:
        return _largest_through(group, value, "cpu" if twin is None else device)
    options, result = dist.AllreduceOptions(), torch.tensor([value], device="cpu")
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, dist.default_pg_timeout  # type: ignore[assignment]
    twin.allreduce([result], options).wait()
    return int(result)


def _largest_through(group: ProcessGroup, value: int, device: torch.device | str) -> int:
    result = torch.tensor([value], device=device)
    dist.all_reduce(result, dist.ReduceOp.MAX, group)
    return int(result)


def _gloo_twin(group: ProcessGroup, device: torch.device) -> Any:
    """gloo between the group's ranks, or False. `new_group` would rename the user's next groups."""
    _largest_through(group, 0, device)  # all ranks are here, so the time-out can be short
    twin, cause = None, "another rank could not connect"
    try:
        store = dist.PrefixStore("trainops/gloo", group.get_group_store())
        twin = dist.ProcessGroupGloo(store, group.rank(), group.size(), _CONNECT_TIMEOUT)
    except RuntimeError as error:
        cause = str(error)
    if not _largest_through(group, twin is None, device):
        return twin
    warnings.warn(
        f"trainops cannot use gloo between the hosts ({cause}), so the head waits for the GPU "
        "once a step. Set GLOO_SOCKET_IFNAME, or give the head a max_batch_size.",
        stacklevel=2,
    )
    return False


def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, since a store's own `wait` logs a failure when its time is up."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def require_all_ranks(group: ProcessGroup | None, what: str) -> None:
    """Goes before a collective. Raises where `if rank == 0:` would otherwise make it hang."""
    if group is None:
        return
    store, key, others = group.get_group_store(), "trainops/arrived", group.size() - 1
    if group.rank():
        store.add(key, 1)
    elif comes_true(lambda: store.add(key, 0) >= others, _ARRIVAL_SECONDS):
        store.add(key, -others)
    else:
        raise RuntimeError(
            f"{what} joins the classes of all ranks, but after {_ARRIVAL_SECONDS:.0f} s the others "
            "have not called it. Call it on every rank, not only on the main one."
        )
