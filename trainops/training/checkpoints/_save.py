"""Saving on any number of ranks, so that an interrupted save leaves the last one."""

import dataclasses
import os
import pickle
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ...head.shards._holders import splits_of
from ...head.shards._shard import Shard
from ...head.shards._split import Split
from ...runtime import _groups
from .._optimizers import with_sharded_state
from ._format import VERSION, VERSION_KEY, listed, model_state, plain_errors
from ._replicas import refuse_unequal_replicas

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    extra: Any = None,
    process_group: ProcessGroup | None = None,
) -> None:
    """Replaces the checkpoint in `directory`. If interrupted, the last one is still there.

    Call it on every rank, with a directory that all can reach. `extra` is anything that pickles
    and is the same on all ranks, such as the epoch and a scheduler's state dict.
    """
    import torch.distributed.checkpoint as dcp

    directory, group = Path(directory), _groups.resolve(process_group)
    splits = splits_of(model)
    weights, tensors = model_state(model, splits)
    state = {
        VERSION_KEY: torch.tensor(VERSION),
        "model": weights,
        "optimizers": {
            str(i): _optimizer_state(each, splits)
            for i, each in enumerate(listed(optimizer, splits))
        },
        "extra": (extra,),  # torch would take a dict or a list apart
    }
    if group is not None:
        refuse_unequal_replicas(state, model, tensors, group)
    data = directory / _on_first_rank(lambda: f"data-{uuid.uuid4().hex}", group)
    # Where buffers differ, the first rank's are the ones that DDP would go on with.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        with plain_errors():
            dcp.save(
                state,
                checkpoint_id=data,
                planner=planner,
                process_group=group,
                no_dist=group is None,
            )
    except BaseException:
        shutil.rmtree(data, ignore_errors=True)
        raise
    _on_first_rank(lambda: _publish(data), group)


def _optimizer_state(optimizer: Optimizer, splits: dict[Tensor, Split]) -> dict[str, Any]:
    saved = with_sharded_state(optimizer, optimizer.state_dict(), splits, Shard.of)
    state = {
        str(j): {
            name: value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value
            for name, value in values.items()
        }
        for j, values in saved["state"].items()
    }
    return {"state": state, "param_groups": (saved["param_groups"],)}


def _publish(data: Path) -> None:
    """Points the directory's metadata at `data`, and then deletes all other data."""
    metadata = pickle.loads((data / ".metadata").read_bytes())
    metadata.storage_data = {
        index: dataclasses.replace(place, relative_path=f"{data.name}/{place.relative_path}")
        for index, place in metadata.storage_data.items()
    }
    with open(data / ".metadata", "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(data / ".metadata", data.parent / ".metadata")
    for other in data.parent.iterdir():
        if other != data and _DATA_FOLDER.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def _on_first_rank(function: Callable[[], Any], group: ProcessGroup | None) -> Any:
    """Calls `function` once. Every rank waits for it, and gets its result or its OSError."""
    if group is None:
        return function()
    outcome: list[Any] = [None]
    if group.rank() == 0:
        try:
            outcome = [function()]
        except OSError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]
