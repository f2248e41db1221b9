"""TRAINOPS_DEBUG=1: before each exchange, checks that all ranks have reached the same layer."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ._call import Call
from ._exchange import group_of
from ._labels import FIX, label_of

enabled = False


def read_setting() -> None:
    """Runs on import and whenever a layer is made: the environment is too slow for every call."""
    global enabled
    enabled = os.environ.get("TRAINOPS_DEBUG") == "1"


def checked(run: Callable[[], Any], call: Call) -> Any:
    channels = len(call.convolution.weight) if call.convolution else call.x.shape[1]
    place, group = f"{label_of(call.key).name!r} ({channels} channels)", group_of(call.group)
    _check_ranks_agree(f"the forward of {place}", group)
    result = run()
    exchanging = result if isinstance(result, Tensor) else result.moments
    if exchanging.grad_fn is not None:
        exchanging.grad_fn.register_prehook(
            lambda _: _check_ranks_agree(f"the backward of {place}", group)
        )
    return result


def _check_ranks_agree(place: str, group: ProcessGroup) -> None:
    places = [""] * group.size()
    dist.all_gather_object(places, place, group=group)
    if len(set(places)) > 1:
        ranks = dist.get_process_group_ranks(group)
        listing = "; ".join(f"rank {r} is in {p}" for r, p in zip(ranks, places, strict=True))
        raise RuntimeError(f"the ranks have reached different SyncBN layers: {listing}. {FIX}")


read_setting()
