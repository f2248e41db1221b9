"""Checks that what a checkpoint holds only once is the same on all ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ...head.shards._shard import Shard

# Without SyncBN these differ, and any rank's will do.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SAMPLES = 32
# Replicas that each compute their own gradient differ by rounding.
_TOLERANCE = 1e-3


def refuse_unequal_replicas(
    state: dict[str, Any], model: nn.Module, tensors: dict[str, Tensor], group: ProcessGroup
) -> None:
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    broadcast = {b for wrapper in wrappers if wrapper.broadcast_buffers for b in wrapper.buffers()}
    exempt = {f"model.{key}" for key, tensor in tensors.items() if tensor in broadcast}
    own: dict[str, tuple[Any, list[float]]] = {}
    for key, value in _tensors(state, ""):
        if key.startswith("extra") and isinstance(value, Shard):
            own[key] = group.rank(), []
        elif key.startswith("extra") and not (value.dim() and value.is_floating_point()):
            continue  # such as a rank's last loss, or its generator's state
        elif type(value) in (Tensor, nn.Parameter):  # not a shard, ours or torch's
            by_convention = key in exempt or key.endswith(_STATISTICS)
            own[key] = tuple(value.shape), [] if by_convention else _fingerprint(value)

    first: list[Any] = [own]
    dist.broadcast_object_list(first, group=group, group_src=0)
    differing = [key for key in own if key in first[0] and not _agree(own[key], first[0][key])]
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, differing[:3], group=group)
    if keys := list(dict.fromkeys(key for each in found for key in each)):
        raise ValueError(
            f"the ranks differ in {keys[:3]}, of which the checkpoint would keep one copy. If "
            "such a tensor has a row for each of a rank's classes, keep it in the model and "
            "declare it with trainops.mark_sharded. Otherwise make it the same on all ranks."
        )


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path[:-1], value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}{key}.")


def _fingerprint(tensor: Tensor) -> list[float]:
    """A few values from all over, and the root mean square of all."""
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
        return []
    values = tensor.detach().flatten()
    values = values.abs() if values.is_complex() else values
    values = values.float().nan_to_num(0, 0, 0)
    sample = values[:: -(-len(values) // _SAMPLES)]
    return torch.cat([sample, values.norm()[None] / len(values) ** 0.5]).tolist()


def _agree(one: tuple[Any, list[float]], other: tuple[Any, list[float]]) -> bool:
    limit = _TOLERANCE * max(map(abs, other[1]), default=0)
    pairs = zip(one[1], other[1], strict=False)
    return one[0] == other[0] and not any(abs(a - b) > limit for a, b in pairs)
