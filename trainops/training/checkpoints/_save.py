"""Saving on any number of ranks. The last checkpoint stays until the new one has been read back."""

import dataclasses
import os
import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ...head.shards._optimizer_state import as_own, with_rows
from ...head.shards._shard import Shard
from ...runtime import _groups
from ...storage._checkpoint import Checkpoint, Layout
from ...storage._distributed import INDEX, sealed
from .._optimizers import kind_of
from . import _folder
from ._agreement import gather, on_all_ranks, on_first_rank
from ._model import ModelState, is_distributed
from ._replicas import digest, is_dense, refuse_unequal_replicas


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    extra: Any = None,
    process_group: ProcessGroup | None = None,
) -> None:
    """Replaces the checkpoint in `directory`. If it raises or dies, the last one is still there.

    Call it on every rank, with a directory that all can reach. `extra` is anything that pickles,
    such as the epoch and a scheduler's state dict.
    """
    group = _groups.resolve(process_group)
    folder = on_all_ranks(lambda: _folder.as_folder(directory), group)
    layout = _layout(model, optimizer, extra, group)
    name = on_first_rank(lambda: _folder.begin(folder), group)
    seen = gather(_folder.is_pending(folder, name), group)
    try:
        if not all(seen):
            raise RuntimeError(
                f"rank {seen.index(False)} does not see the folder {folder} that rank 0 sees. Give "
                "all ranks one path, on a file system that they share."
            )
        _write(folder / name, layout, group)
        index = on_first_rank(lambda: _index_of(folder / name, layout), group)
        on_all_ranks(lambda: _read_back(folder, index, *_groups.position(group)), group)
        on_first_rank(lambda: _folder.publish(folder, name, index), group)
    except Exception as error:
        if on_first_rank(lambda: _give_up(folder, name), group):
            raise RuntimeError(
                f"another process saved to {folder} meanwhile. Its checkpoint stands, and this one "
                "was not written. Give each run a folder of its own."
            ) from error
        raise


def _give_up(folder: Path, name: str) -> bool:
    """Whether another save has taken this one's ticket away."""
    is_overtaken = not _folder.is_pending(folder, name) and (folder / INDEX).exists()
    _folder.discard(folder, name)
    return is_overtaken


def _layout(model: nn.Module, optimizer: Any, extra: Any, group: ProcessGroup | None) -> Layout:
    weights = on_all_ranks(lambda: ModelState(model), group)
    optimizers = on_all_ranks(lambda: weights.optimizers(optimizer), group)

    def state_of(each: Optimizer) -> dict[str, Any]:
        own = as_own(each, each.state_dict(), weights.splits)
        return with_rows(each, own, weights.splits, Shard.of)

    states = on_all_ranks(lambda: list(map(state_of, optimizers)), group)
    layout = Layout()
    layout.add(("extra",), (extra,))
    if group is not None:
        everything = {"model": weights.values, "optimizers": states, "extra": extra}
        refuse_unequal_replicas(everything, weights, group)
        extras = gather(on_all_ranks(lambda: digest(extra), group), group)
        if extras[group.rank()] != extras[0]:
            layout.add(("extra_of_rank", group.rank(), "of", group.size()), (extra,))
    layout.add_tree(("model",), weights.values, weights.module_metadata(), _is_separate)
    for i, (each, state) in enumerate(zip(optimizers, states, strict=True)):
        layout.add(("optimizers", i, "param_groups"), (state.pop("param_groups"),))
        layout.add_tree(("optimizers", i), state, kind_of(each), _is_separate)
    return layout


def _is_separate(value: Any) -> bool:
    """Other tensors are pickled with their structure."""
    if is_dense(value):
        return not value.requires_grad
    return isinstance(value, Shard) or is_distributed(value)


def _write(data: Path, layout: Layout, group: ProcessGroup | None) -> None:
    import torch.distributed.checkpoint as dcp

    # Where running statistics differ, the first rank's are the ones that DDP would go on with.
    planner = dcp.DefaultSavePlanner(False, False, dedup_save_to_lowest_rank=True)
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                layout.values,
                storage_writer=dcp.FileSystemWriter(data),
                planner=planner,
                process_group=group,
                no_dist=group is None,
            )
    except dcp.CheckpointException as wrapper:  # which is not even an Exception
        raise next(iter(wrapper.failures.values()))[0] from wrapper
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def _index_of(data: Path, layout: Layout) -> bytes:
    """torch's index, for the folder above."""
    index = pickle.loads((data / INDEX).read_bytes())
    (data / INDEX).unlink()
    index.storage_data = {
        at: dataclasses.replace(place, relative_path=f"{data.name}/{place.relative_path}")
        for at, place in index.storage_data.items()
    }
    index.planner_data = {key: layout.paths.get(key, (key,)) for key in index.state_dict_metadata}
    index.storage_meta = None  # which holds this machine's path
    return sealed(index)


def _read_back(folder: Path, index: bytes, rank: int, ranks: int) -> None:
    with Checkpoint(folder, index=index) as checkpoint:
        if rank == 0:
            checkpoint.check_layout()
        checkpoint.check_files(checkpoint.file_names()[rank::ranks])
