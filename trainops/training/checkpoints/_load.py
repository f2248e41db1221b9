"""Loading on any number of ranks: everything, a part of the model, or into other classes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ...head.shards._holders import splits_of
from ...head.shards._shard import Shard, unwrap
from ...head.shards._split import Split
from ...runtime import _groups
from .._optimizers import check_options, parameters_of
from ._class_maps import ClassMap, copy_rows, old_ids_of
from ._format import VERSION, VERSION_KEY, listed, model_state


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    part: str | None = None,
    class_map: ClassMap | Mapping[str, ClassMap] | None = None,
    weights_only: bool = False,
    process_group: ProcessGroup | None = None,
) -> Any:
    """Loads what `save_checkpoint` wrote on any number of ranks, and returns its `extra`.

    Raises FileNotFoundError if no save has completed.

    Args:
        part: the name of a saved submodule, such as "backbone", of which `model` is a copy.
        class_map: for each class of the head, its id in the checkpoint, or -1 if it is new; or
            {new id: old id}. New classes keep their weights, and their optimiser state is zero.
            With several heads, a dict of such maps by the head's name.
        weights_only: runs no code from the files. Otherwise they are unpickled: trust the source.
    """
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    from ._reader import Reader

    reader = Reader(Path(directory), _groups.resolve(process_group), weights_only)
    stored = reader.entries
    if VERSION_KEY not in stored:
        raise ValueError(f"{directory} was not written by trainops.save_checkpoint.")
    if reader.load({VERSION_KEY: torch.tensor(0)})[VERSION_KEY] > VERSION:
        raise ValueError(f"{directory} was saved by a newer trainops. Upgrade to load it.")

    # Whatever can be checked is checked before anything is overwritten.
    splits = splits_of(model)
    optimizers, prefix = listed(optimizer, splits), _prefix(part, stored)
    if part and optimizers:
        raise ValueError("an optimiser's state is of the whole model. Load a part without it.")
    weights, tensors = model_state(model, splits)
    saved = _under(prefix, stored)
    old_ids = old_ids_of(class_map, model, splits)
    mapped = {key: old_ids[tensor] for key, tensor in tensors.items() if tensor in old_ids}
    skipped = _partial_aliases(weights, tensors, saved)
    _check_model(weights, saved, mapped, skipped)
    groups = {f"optimizers.{i}.param_groups": None for i in range(len(optimizers))}
    if missing := groups.keys() - stored.keys():
        raise ValueError(f"the checkpoint holds only {len(groups) - len(missing)} optimisers.")
    objects = reader.load({"extra": None, **groups})
    saved_groups = [objects[key][0] for key in groups]

    # Flat keys. What is mapped is read apart, one saved shard at a time.
    direct = {prefix + key: value for key, value in weights.items() if key not in skipped}
    apart = {prefix + key: (ids, splits[tensors[key]]) for key, ids in mapped.items()}
    for i, (each, its_groups) in enumerate(zip(optimizers, saved_groups, strict=True)):
        entries = _under(f"optimizers.{i}.state.", stored)
        _check_optimizer(each, its_groups, entries)
        parameters = parameters_of(each)
        for name, entry in entries.items():
            key, parameter = f"optimizers.{i}.state.{name}", parameters[int(name.split(".")[0])]
            direct[key] = _room_for(entry, parameter, splits.get(parameter))
            if parameter in old_ids and getattr(entry, "size", None):
                apart[key] = old_ids[parameter], splits[parameter]

    loaded = reader.load({key: value for key, value in direct.items() if key not in apart})
    for key, (ids, split) in apart.items():
        loaded[key] = direct[key]
        copy_rows(unwrap(loaded[key]), split.own_rows(ids), reader.shards(key))
    for key, value in weights.items():
        value = loaded.get(prefix + key, value)
        # Only a module that is known to hold classes takes a shard apart by itself.
        weights[key] = unwrap(value)
    set_model_state_dict(model, weights)
    for i, (each, its_groups) in enumerate(zip(optimizers, saved_groups, strict=True)):
        state: dict[int, dict[str, Any]] = {}
        for key, value in _under(f"optimizers.{i}.state.", loaded).items():
            j, name = key.split(".", 1)
            state.setdefault(int(j), {})[name] = unwrap(value)
        each.load_state_dict({"state": state, "param_groups": its_groups})
    return objects["extra"][0]


def _under(prefix: str, stored: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: entry for key, entry in stored.items() if key.startswith(prefix)}


def _prefix(part: str | None, stored: dict[str, Any]) -> str:
    prefix = f"model.{part.strip('.')}." if part else "model."
    if part and not _under(prefix, stored):
        parts = sorted({key.split(".")[0] for key in _under("model.", stored) if "." in key})
        raise ValueError(f"the checkpoint has no part {part!r}. Its model has {parts}.")
    return prefix


def _partial_aliases(
    weights: dict[str, Any], tensors: dict[str, Tensor], stored: dict[str, Any]
) -> set[str]:
    """Older checkpoints hold one rank's rows under the second name of a tied weight."""
    shards = [key for key in tensors if isinstance(weights[key], Shard) and key in stored]
    whole = {tensors[key] for key in shards if stored[key].size == weights[key].shape}
    return {k for k in shards if tensors[k] in whole and stored[k].size != weights[k].shape}


def _check_model(
    weights: dict[str, Any], stored: dict[str, Any], mapped: dict[str, Tensor], skipped: set[str]
) -> None:
    tensors = {key for key, value in weights.items() if isinstance(value, Tensor)}
    others = tuple(weights.keys() - tensors)  # extra state, which may be nested
    missing = sorted(tensors - stored.keys())
    unexpected = sorted(key for key in stored.keys() - tensors if not key.startswith(others))
    if missing or unexpected:
        raise ValueError(
            f"the checkpoint is of another model. It lacks {len(missing)} keys {missing[:3]} "
            f"and has {len(unexpected)} others {unexpected[:3]}."
        )
    for key in sorted(tensors - skipped):
        had, has = tuple(stored[key].size), tuple(weights[key].size())
        same_rows = had[1:] == has[1:]
        if had != has and not (key in mapped and same_rows):
            hint = " To change the number of classes, pass a class_map." * same_rows
            raise ValueError(f"{key} was saved with shape {had}, but the model's is {has}.{hint}")
        if key in mapped and (last := int(mapped[key].max())) >= had[0]:
            raise ValueError(f"class_map names class {last}, but {key} was saved with {had[0]}.")


def _check_optimizer(
    optimizer: Optimizer, saved_groups: list[dict[str, Any]], stored: dict[str, Any]
) -> None:
    had, has = ([len(g["params"]) for g in gs] for gs in (saved_groups, optimizer.param_groups))
    if had != has:
        raise ValueError(
            f"the saved optimiser had groups of {had} parameters, but this one has {has}."
        )
    check_options(optimizer, saved_groups, [[key.split(".", 1)[1] for key in stored]])


def _room_for(entry: Any, parameter: Tensor, split: Split | None) -> Tensor | None:
    """Empty state to load into, since an optimiser has none before its first step."""
    if not hasattr(entry, "size"):
        return None
    dtype = entry.properties.dtype
    if split is not None and entry.size:
        return Shard.of(torch.zeros_like(parameter, dtype=dtype), split)
    if entry.size and entry.size == parameter.shape:  # which FSDP may have split
        return torch.empty_like(parameter, dtype=dtype)
    return torch.empty(entry.size, dtype=dtype)
