"""Saving and resuming on any number of ranks, through torch.distributed.checkpoint.

A checkpoint is a folder that torch's own tools read. Its `.metadata` points into one subfolder
of data, and is replaced in one step when the next subfolder is complete. Its keys:

    model.NAME                       the state dict; a head's tensors have all its classes
    optimizers.I.state.J.NAME        optimiser I's state for its parameter J
    optimizers.I.param_groups, extra pickled, each in a tuple of one
    trainops_checkpoint_version
"""

import dataclasses
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ..head._classifier import ShardedClassifier, heads_of
from ..head._shard import Shard, unwrap
from ..runtime import _groups

_VERSION = 1
_VERSION_KEY = "trainops_checkpoint_version"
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
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    directory, group = Path(directory), _groups.resolve(process_group)
    owners = _owners(model)
    state = {
        _VERSION_KEY: torch.tensor(_VERSION),
        "model": get_model_state_dict(model),
        "optimizers": {
            str(i): _optimizer_state(each, owners) for i, each in enumerate(_listed(optimizer))
        },
        "extra": (extra,),  # torch would take a dict or a list apart
    }
    data = directory / _on_first_rank(lambda: f"data-{uuid.uuid4().hex}", group)
    with _plain_errors():
        dcp.save(state, checkpoint_id=data, process_group=group, no_dist=group is None)
    _on_first_rank(lambda: _publish(data), group)


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    process_group: ProcessGroup | None = None,
) -> Any:
    """Loads what `save_checkpoint` wrote on any number of ranks, and returns its `extra`.

    Raises FileNotFoundError if no save has completed. Loading unpickles: trust the source.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    directory, group = Path(directory), _groups.resolve(process_group)
    if not (directory / ".metadata").is_file():
        raise FileNotFoundError(f"{directory} holds no complete checkpoint.")

    def load(state: dict[str, Any]) -> dict[str, Any]:
        with _plain_errors():
            dcp.load(state, checkpoint_id=directory, process_group=group, no_dist=group is None)
        return state

    stored = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    if _VERSION_KEY not in stored:
        raise ValueError(f"{directory} was not written by trainops.save_checkpoint.")
    if load({_VERSION_KEY: torch.tensor(0)})[_VERSION_KEY] > _VERSION:
        raise ValueError(f"{directory} was saved by a newer trainops. Upgrade to load it.")

    # Whatever can be checked is checked before anything is overwritten.
    optimizers, owners = _listed(optimizer), _owners(model)
    weights = get_model_state_dict(model)
    _check_model(weights, _under("model.", stored))
    groups = {f"optimizers.{i}.param_groups": None for i in range(len(optimizers))}
    if missing := groups.keys() - stored.keys():
        raise ValueError(f"the checkpoint holds only {len(groups) - len(missing)} optimisers.")
    saved_groups = [saved for (saved,) in load(groups).values()] if groups else []
    states = {
        str(i): {"state": _room_for(each, saved, _under(f"optimizers.{i}.state.", stored), owners)}
        for i, (each, saved) in enumerate(zip(optimizers, saved_groups, strict=True))
    }

    state = load({"model": weights, "optimizers": states, "extra": None})
    set_model_state_dict(model, weights)
    for each, saved, loaded in zip(optimizers, saved_groups, states.values(), strict=True):
        plain = {
            int(j): {name: unwrap(value) for name, value in values.items()}
            for j, values in loaded["state"].items()
        }
        each.load_state_dict({"state": plain, "param_groups": saved})
    return state["extra"][0]


def _listed(optimizer: Optimizer | Sequence[Optimizer]) -> Sequence[Optimizer]:
    return optimizer if isinstance(optimizer, Sequence) else [optimizer]


def _owners(model: nn.Module) -> dict[Tensor, ShardedClassifier]:
    return {parameter: head for head in heads_of(model) for parameter in head.parameters()}


def _under(prefix: str, stored: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: entry for key, entry in stored.items() if key.startswith(prefix)}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _optimizer_state(
    optimizer: Optimizer, owners: dict[Tensor, ShardedClassifier]
) -> dict[str, Any]:
    saved, parameters = optimizer.state_dict(), _parameters(optimizer)

    def stored(name: str, value: Any, parameter: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.to_dense() if value.is_sparse else value
        if (head := owners.get(parameter)) is None or value.dim() == 0:
            return value
        if value.shape != parameter.shape:
            raise ValueError(
                f"{type(optimizer).__name__}'s {name} does not have the shape of the head's "
                "parameter, so it cannot follow the classes. Give the head an optimiser with "
                "elementwise state, such as SGD or Adam."
            )
        return Shard.of(value, head.classes.start, head.num_classes)

    state = {
        str(j): {name: stored(name, value, parameters[j]) for name, value in values.items()}
        for j, values in saved["state"].items()
    }
    return {"state": state, "param_groups": (saved["param_groups"],)}


def _room_for(
    optimizer: Optimizer,
    saved_groups: list[dict[str, Any]],
    stored: dict[str, Any],
    owners: dict[Tensor, ShardedClassifier],
) -> dict[str, dict[str, Any]]:
    """Empty state to load into, since an optimiser has none before its first step."""
    had, has = ([len(g["params"]) for g in gs] for gs in (saved_groups, optimizer.param_groups))
    if had != has:
        raise ValueError(
            f"the saved optimiser had groups of {had} parameters, but this one has {has}."
        )
    parameters = _parameters(optimizer)
    state: dict[str, dict[str, Any]] = {}
    for key, entry in stored.items():
        j, name = key.split(".", 1)
        parameter, value = parameters[int(j)], None
        if hasattr(entry, "size"):
            dtype, head = entry.properties.dtype, owners.get(parameter)
            if head is not None and entry.size:
                rows = torch.empty_like(parameter, dtype=dtype)
                value = Shard.of(rows, head.classes.start, head.num_classes)
            elif entry.size and entry.size == parameter.shape:  # which FSDP may have split
                value = torch.empty_like(parameter, dtype=dtype)
            else:
                value = torch.empty(entry.size, dtype=dtype)
        state.setdefault(j, {})[name] = value
    return state


def _check_model(weights: dict[str, Any], stored: dict[str, Any]) -> None:
    tensors = {key for key, value in weights.items() if isinstance(value, Tensor)}
    others = tuple(weights.keys() - tensors)  # extra state, which may be nested
    missing = sorted(tensors - stored.keys())
    unexpected = sorted(key for key in stored.keys() - tensors if not key.startswith(others))
    if missing or unexpected:
        raise ValueError(
            f"the checkpoint is of another model. It lacks {len(missing)} keys {missing[:3]} "
            f"and has {len(unexpected)} others {unexpected[:3]}."
        )
    for key in sorted(tensors):
        if stored[key].size != weights[key].size():
            raise ValueError(
                f"{key} was saved with shape {tuple(stored[key].size)}, but the model's is "
                f"{tuple(weights[key].size())}."
            )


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


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises a rank's own error in place of torch's wrapper, which is not even an Exception."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise error from wrapper
