"""Steps that succeed on all ranks, or raise on all."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

_Result = TypeVar("_Result")


def gather(own: _Result, group: ProcessGroup | None) -> list[_Result]:
    if group is None:
        return [own]
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, own, group=group)
    return found


def on_all_ranks(function: Callable[[], _Result], group: ProcessGroup | None) -> _Result:
    """This rank's result, once every rank has one."""
    try:
        result = function()
    except Exception as error:
        gather(_portable(error), group)
        raise
    errors: list[Exception | None] = gather(None, group)
    for rank, other in enumerate(errors):
        if other is not None:
            other.add_note(f"That happened on rank {rank}.")
            raise other
    return result


def on_first_rank(function: Callable[[], _Result], group: ProcessGroup | None) -> _Result:
    """Every rank gets its result."""
    if group is None:
        return function()
    result = [on_all_ranks(lambda: None if group.rank() else function(), group)]
    dist.broadcast_object_list(result, group=group, group_src=0)
    return result[0]  # type: ignore[return-value]


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
