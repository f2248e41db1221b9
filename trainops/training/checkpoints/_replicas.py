"""Checks that what a checkpoint holds only once is the same on all ranks, to the byte."""

import hashlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ...head.shards._shard import Shard
from ...runtime._trees import dotted, leaves
from ._agreement import gather, on_all_ranks, on_first_rank
from ._model import ModelState, is_distributed

# Each rank's are an estimate of the same moments.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def refuse_unequal_replicas(state: dict[str, Any], model: ModelState, group: ProcessGroup) -> None:
    """`state` has "model", "optimizers" and "extra"."""
    wrappers = [m for m in model.model.modules() if isinstance(m, DistributedDataParallel)]
    broadcast = {b for wrapper in wrappers if wrapper.broadcast_buffers for b in wrapper.buffers()}
    exempt = {f"model.{name}" for name, tensor in model.tensors.items() if tensor in broadcast}
    shards: dict[tuple[str, int], bytes] = {}

    def digests() -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, leaf in leaves(state):
            if (key := dotted(path)) in exempt or (
                path[0] == "model" and key.endswith(_STATISTICS)
            ):
                found[key] = getattr(leaf, "shape", None)
            elif isinstance(leaf, Shard):
                found[key] = group.rank() if path[0] == "extra" else None
                if leaf.place.ranks() < group.size():  # several groups hold a head each
                    shards[key, leaf.place.classes.start] = digest(leaf.rows)
            elif path[0] != "extra" or _may_be_weights(leaf):
                found[key] = None if is_distributed(leaf) else digest(leaf)
        return found

    own = on_all_ranks(digests, group)
    first = on_first_rank(lambda: own, group)
    differing = [
        key
        for key in own | first
        if own.get(key, ...) != first.get(key, ...)
        and not (key.startswith("extra") and (key not in own or key not in first))
    ]
    everyones = gather((differing[:3], shards), group)
    keys = [key for each, _ in everyones for key in each]
    held = {place: value for _, each in everyones for place, value in each.items()}
    keys += [place[0] for _, each in everyones for place in each if each[place] != held[place]]
    if keys := list(dict.fromkeys(keys)):
        raise ValueError(
            f"the ranks differ in {keys[:3]}, of which the checkpoint would keep one copy. If "
            "such a tensor has a row for each of a rank's classes, keep it in the model and "
            "declare it with trainops.mark_sharded. Otherwise make it the same on all ranks."
        )


def _may_be_weights(value: Any) -> bool:
    """Unlike a rank's last loss or its generator's state, these matter on any number of ranks."""
    return isinstance(value, Tensor) and value.dim() > 0 and value.is_floating_point()


def digest(value: Any) -> bytes:
    hasher = _Hasher(pickled := io.BytesIO())
    hasher.dump(value)
    hasher.hash.update(pickled.getbuffer())
    return hasher.hash.digest()


class _Hasher(pickle.Pickler):
    """Takes out what pickles in different ways though it is equal."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.hash = hashlib.sha256()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            value = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped())
        if is_dense(value.data if type(value) is torch.nn.Parameter else value):
            plain = value.detach().resolve_conj().resolve_neg().cpu()
            flat = plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            self.hash.update(flat.numpy().data)
            value = f"{plain.dtype} {plain.shape}"
        elif type(value) in (set, frozenset):
            value = repr(sorted(map(digest, value)))
        elif isinstance(value, torch.device):
            value = value.type
        if type(value) is not str:
            return None
        self.hash.update(ascii(value).encode())
        return 0


def is_dense(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )
