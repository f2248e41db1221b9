"""This rank's state dicts from a checkpoint: everything, a part of the model, or other classes."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...head.shards._optimizer_state import parameters_by_id
from ...head.shards._shard import unwrap
from ...runtime import _torch_private as private
from ...runtime._trees import KeyPath, map_leaves
from ...storage._checkpoint import Checkpoint, Stored
from .._optimizers import check_kind
from ._class_maps import copy_rows, old_ids_of
from ._model import ModelState, is_distributed


class States:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: ModelState,
        optimizers: Sequence[Optimizer],
        part: str | None,
        class_map: Any,
    ) -> None:
        if part and optimizers:
            raise ValueError("an optimiser's state is of the whole model. Load a part without it.")
        self._checkpoint, self._model = checkpoint, model
        self._old_ids = old_ids_of(class_map, model.model, model.splits)
        saved, metadata = checkpoint.tree("model")
        prefix = _prefix(part, saved)
        saved = _under(prefix, saved)
        if checkpoint.version() == 1:
            saved = self._completed(saved)
        self._misfit = self._compare(saved)
        trees = [self._saved_optimizer(i, each) for i, each in enumerate(optimizers)]

        self._weights = copy.copy(model.own)
        self._weights.clear()  # but for its metadata
        for name, value in saved.items():
            self._weights[self._key_for(name)] = self._weight(name, value)
        own = private.all_metadata(self._weights)
        for path in own:
            name = f"{prefix}{model.plain(path)}".rstrip(".")
            own[path] = (metadata or {}).get(name, own[path])
        self._optimizers = [
            (each, self._optimizer_state(each, tree))
            for each, tree in zip(optimizers, trees, strict=True)
        ]

    def apply(self) -> None:
        model = self._model.model
        # Only the modules can tell whether they take what does not fit, and they tell it late.
        before = self._misfit and map_leaves(_copied, model.state_dict())
        try:
            model.load_state_dict(self._weights)
        except RuntimeError as error:
            if not self._misfit:
                raise
            model.load_state_dict(before)  # type: ignore[arg-type]
            raise ValueError(self._misfit) from error
        for optimizer, state in self._optimizers:
            optimizer.load_state_dict(state)

    def _completed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Version 1 can hold one rank's rows under the second name of a tied weight."""
        from ...storage._version_1 import with_keys_of

        model = self._model
        saved = with_keys_of(model.values, saved)
        shards = {
            name: t for name, t in model.tensors.items() if t in model.splits and name in saved
        }
        for name, tensor in shards.items():
            aliases = (saved[other] for other, same in shards.items() if same is tensor)
            saved[name] = max(aliases, key=lambda stored: self._checkpoint.shape(stored.key))
        return saved

    def _key_for(self, name: str) -> str:
        """With the wrappers' prefixes, also for a name that the model's state dict lacks."""
        if name in self._model.keys:
            return self._model.keys[name]
        paths = {self._model.plain(path): path for path in private.all_metadata(self._model.own)}
        owner = max((p for p in paths if name.startswith(f"{p}.")), key=len, default="")
        return f"{paths.get(owner, '')}.{name.removeprefix(owner).lstrip('.')}".lstrip(".")

    def _compare(self, saved: dict[str, Any]) -> str:
        """What does not fit. Raises at once, unless modules with their own loading may take it."""
        model, problems = self._model, {}
        missing, others = (
            sorted(model.keys.keys() - saved.keys()),
            sorted(saved - model.keys.keys()),
        )
        for name in *missing, *others:
            problems[name] = (
                f"the checkpoint is of another model. It lacks {len(missing)} keys {missing[:3]} "
                f"and has {len(others)} others {others[:3]}."
            )
        for name, tensor in model.tensors.items():
            if not isinstance(saved.get(name), Stored) or torch.nn.parameter.is_lazy(tensor):
                continue
            had, has = self._checkpoint.shape(saved[name].key), tuple(model.values[name].shape)
            same_rows, ids = had[1:] == has[1:], self._old_ids.get(tensor)
            if had != has and not (ids is not None and same_rows):
                hint = " To change the number of classes, pass a class_map." * same_rows
                problems[name] = (
                    f"{name} was saved with shape {had}, but the model's is {has}.{hint}"
                )
            elif ids is not None and (last := int(ids.max())) >= had[0]:
                raise ValueError(
                    f"class_map names class {last}, but {name} was saved with {had[0]}."
                )
        for name, problem in problems.items():
            own, above = model.tensors.get(name), model.modules_above(self._key_for(name))
            is_split = own in model.splits or is_distributed(own)
            if is_split or not any(map(private.has_own_loading, above)):
                raise ValueError(problem)
        return next(iter(problems.values()), "")

    def _weight(self, name: str, value: Any) -> Any:
        tensor, present = self._model.tensors.get(name), self._model.values.get(name)
        if not isinstance(value, Stored):
            return self._checkpoint.filled(value)
        if tensor is not None and tensor in self._model.splits:
            kept = unwrap(present).to("cpu", copy=True) if tensor in self._old_ids else None
            return self._rows(value, tensor, kept)
        if is_distributed(present):
            return self._like(value, present)
        return (
            self._checkpoint.read(value) if tensor is None else self._checkpoint.tensor(value.key)
        )

    def _saved_optimizer(self, i: int, optimizer: Optimizer) -> dict[str, Any]:
        if (key := f"optimizers.{i}.param_groups") not in self._checkpoint.entries:
            raise ValueError(f"the checkpoint holds only {i} optimisers.")
        tree, kind = self._checkpoint.tree(f"optimizers.{i}")
        (groups,) = self._checkpoint.value(key)
        had, has = ([len(g["params"]) for g in each] for each in (groups, optimizer.param_groups))
        if had != has:
            raise ValueError(
                f"the saved optimiser had groups of {had} parameters, but this one has {has}."
            )
        check_kind(optimizer, saved := tree | {"param_groups": groups}, kind)
        return saved

    def _optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = parameters_by_id(optimizer, saved)

        def read(path: KeyPath, leaf: Any) -> Any:
            if not isinstance(leaf, Stored):
                return leaf
            parameter = parameters.get(path[1]) if path[0] == "state" else None
            shape = self._checkpoint.shape(leaf.key)
            if parameter is not None and shape:
                split = self._model.splits.get(parameter)
                if split is not None and (math.prod(shape) > 1 or split.num_classes == 1):
                    return self._rows(leaf, parameter, None)
                if shape == parameter.shape:  # with its strides, or as FSDP has split it
                    return self._like(leaf, parameter)
            return self._checkpoint.read(leaf)

        return map_leaves(read, saved)

    def _rows(self, stored: Stored, sharded: Tensor, kept: Tensor | None) -> Tensor:
        """This rank's. New classes have their rows of `kept`, or zeros."""
        checkpoint, split = self._checkpoint, self._model.splits[sharded]
        shape = len(split.classes), *checkpoint.shape(stored.key)[1:]
        dtype = checkpoint.dtype(stored.key)
        rows = torch.zeros(shape, dtype=dtype, device="cpu") if kept is None else kept
        if sharded in self._old_ids:
            copy_rows(rows, split.own_rows(self._old_ids[sharded]), checkpoint.shards(stored.key))
        elif checkpoint.shape(stored.key)[0] == split.num_classes:
            checkpoint.fill(rows, stored.key, [split.classes.start] + [0] * (rows.dim() - 1))
        else:
            raise ValueError(f"{stored.key} does not have a row for each of the head's classes.")
        return rows

    def _like(self, stored: Stored, model: Any) -> Tensor:
        dtype = self._checkpoint.dtype(stored.key)
        if not is_distributed(model):
            room = torch.empty_like(model, dtype=dtype, device="cpu", layout=torch.strided)
            return room.copy_(self._checkpoint.tensor(stored.key))
        from torch.distributed.checkpoint.metadata import MetadataIndex

        shards: Any = torch.empty_like(model, dtype=dtype)
        for i, chunk in enumerate(shards.__create_chunk_list__()):
            own = shards.__get_tensor_shard__(MetadataIndex(stored.key, chunk.offsets, i))
            if own.numel():
                self._checkpoint.fill(own, stored.key, chunk.offsets)
        return shards


def _copied(path: KeyPath, value: Any) -> Any:
    is_weight = type(value) is Tensor and not path[0].endswith("_extra_state")
    return value.to("cpu", copy=True) if is_weight else copy.deepcopy(value)


def _under(prefix: str, saved: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in saved.items() if key.startswith(prefix)}


def _prefix(part: str | None, saved: dict[str, Any]) -> str:
    prefix = f"{part.strip('.')}." if part else ""
    if part and not _under(prefix, saved):
        parts = sorted({key.split(".")[0] for key in saved if "." in key})
        raise ValueError(f"the checkpoint has no part {part!r}. Its model has {parts}.")
    return prefix
