"""TRAINOPS_DEBUG=1: before each exchange, checks that all ranks have reached the same layer."""

import inspect

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup


def describe(layer: nn.Module, number: int) -> str:
    """The layer's name in the outermost module that is running it, or else its `number`."""
    label = f"SyncBN number {number} of this process"
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, nn.Module) and caller is not layer:
            label = next((repr(n) for n, m in caller.named_modules() if m is layer), label)
    return f"{label} ({layer.num_features} channels)"


def check_ranks_agree(place: str, group: ProcessGroup) -> None:
    places = [""] * group.size()
    dist.all_gather_object(places, place, group=group)
    if len(set(places)) > 1:
        ranks = dist.get_process_group_ranks(group)
        listing = "; ".join(f"rank {r} is in {p}" for r, p in zip(ranks, places, strict=True))
        raise RuntimeError(
            f"the ranks have reached different SyncBN layers: {listing}. Every rank must run the "
            "same layers in the same order; give a rank with no data an empty batch."
        )
