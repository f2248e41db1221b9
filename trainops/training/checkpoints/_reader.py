"""Reads a checkpoint's folder, if asked without running any code that its files name."""

import functools
import io
import operator
import pathlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup

from ...head.shards._shard import Shard, unwrap
from ...head.shards._split import Split
from ...runtime._groups import GroupHandle
from ._format import plain_errors

_TRUST = "If you trust the checkpoint, load it with weights_only=False."
_RECORDS = "torch.distributed.checkpoint.metadata"
_PLAIN = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class Reader:
    def __init__(
        self, directory: pathlib.Path, group: ProcessGroup | None, weights_only: bool
    ) -> None:
        if not (directory / ".metadata").is_file():
            raise FileNotFoundError(f"{directory} holds no complete checkpoint.")
        with (directory / ".metadata").open("rb") as file:
            index = (_IndexUnpickler if weights_only else pickle.Unpickler)(file).load()
        self.entries: dict[str, Any] = index.state_dict_metadata
        self.files, self.group = _Files(directory, index), group
        self.weights_only = weights_only

    def load(self, state: dict[str, Any], alone: bool = False) -> dict[str, Any]:
        """Fills the tensors of `state`, and replaces its other values."""
        group, planner = None if alone else self.group, _Planner(self.weights_only)
        with plain_errors():
            dcp.load(
                state,
                storage_reader=self.files,
                planner=planner,
                process_group=group,
                no_dist=group is None,
            )
        return state

    def shards(self, key: str) -> Iterator[tuple[range, Any]]:
        """The classes of each saved shard, and a function that reads its rows on this rank."""
        entry = self.entries[key]
        for chunk in entry.chunks:
            classes = range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0])

            def read(classes: range = classes) -> Tensor:
                shape = (len(classes), *entry.size[1:])
                rows = torch.empty(shape, dtype=entry.properties.dtype, device="cpu")
                room = Shard.of(rows, Split(classes, entry.size[0], GroupHandle(None)))
                return unwrap(self.load({key: room}, alone=True)[key])

            yield classes, read


class _Files(dcp.FileSystemReader):
    """With the index that was read once, so that torch never unpickles it."""

    def __init__(self, directory: pathlib.Path, index: Any) -> None:
        super().__init__(directory)
        self.index = index

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self.index


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, weights_only: bool) -> None:
        super().__init__()
        self.weights_only = weights_only

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        if not self.weights_only:
            return super().load_bytes(read_item, value)
        key = read_item.dest_index.fqn
        try:
            loaded = torch.load(value, weights_only=True)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(
                f"{key} holds more than tensors and plain values. Allow its classes with "
                f"torch.serialization.safe_globals. {_TRUST}\n{error}"
            ) from None
        *path, last = self.mappings[key]
        functools.reduce(operator.getitem, path, self.original_state_dict)[last] = loaded  # type: ignore[arg-type, index]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return pathlib.PurePath
        if (module, name) in _PLAIN:
            return super().find_class(module, name)
        if module in ("torch", _RECORDS) and "." not in name:
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__ == _RECORDS
            if is_record or isinstance(found, torch.dtype):
                return found
        raise pickle.UnpicklingError(f"the checkpoint's index names {module}.{name}. {_TRUST}")
