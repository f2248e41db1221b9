"""Reads files of tensors without running code from them."""

import argparse
import collections
import json
import pathlib
import pickle
import re
import types
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core._errors import ExportError, explained
from ..core._files import existing_file

_CHECKPOINT_VERSION = 1  # the newest that trainops.save_checkpoint writes
_OPT_IN = "If you trust the file, pass --allow-pickle: loading it can run any code."


State = dict[str, Any]


def open_checkpoint(path: Path, allow_pickle: bool) -> tuple[State, Callable[[State], State]]:
    """Every entry by its dotted path, and a function that fills in those that were chosen."""
    index = [path] if path.name.endswith(".index.json") else []
    if path.is_dir() and not (path / ".metadata").is_file():
        index = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.index.json"))
        if not index and len(files := list(path.glob("*.safetensors"))) == 1:
            path = files[0]
    if index:
        return _read_shards(index[0], allow_pickle), lambda state: state
    if path.is_dir():
        return _open_distributed(path, allow_pickle)
    return flattened(read_tensors(path, allow_pickle=allow_pickle)), lambda state: state


def _read_shards(index: Path, allow_pickle: bool) -> State:
    with explained(f"{index} is not an index of shards", "Copy it again."):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    shards = (
        read_tensors(index.with_name(Path(n).name), "checkpoint", allow_pickle) for n in names
    )
    return {key: value for shard in shards for key, value in flattened(shard).items()}


def read_tensors(path: Path, what: str = "checkpoint", allow_pickle: bool = False) -> Any:
    """The content of a torch.save file or a safetensors file."""
    with explained(f"The {what} {path} is cut short or of an unknown kind", "Copy it again."):
        with existing_file(path, what).open("rb") as file:
            start = file.read(24)
        if start.startswith(b"version https://git-lfs"):
            raise ExportError(f"{path} is only a Git LFS pointer. Run git lfs pull.")
        if start[8:9] == b"{":
            from safetensors.torch import load_file

            return load_file(path)
        mapped = what != "checkpoint" and start.startswith(b"PK")  # data may exceed the memory
        try:
            with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(
                    path, map_location="cpu", weights_only=not allow_pickle, mmap=mapped
                )
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
            if needed is None:
                raise pickle.UnpicklingError("torch.save did not write it") from error
            fix = _OPT_IN if what == "checkpoint" else "Save plain tensors."
            raise ExportError(
                f"{path} needs to unpickle {needed[1] or needed[2]}. {fix}"
            ) from error


def _harmless_globals() -> list[Any]:
    """What training scripts commonly save beside their weights."""
    scalar, reconstruct = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in (scalar, reconstruct)]  # type: ignore[union-attr]
    dtypes = [type(np.dtype(code)) for code in "?bBhiIlLefd"]
    containers = [argparse.Namespace, types.SimpleNamespace, collections.defaultdict, dict, list]
    paths = [pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath]
    return [*containers, *paths, scalar, reconstruct, *numpy_1, np.ndarray, np.dtype, *dtypes]


def flattened(content: Any, prefix: str = "") -> dict[str, Any]:
    """Every tensor under its dotted path, so that nesting and key prefixes look alike."""
    if isinstance(content, torch.Tensor) or prefix.endswith("_extra_state."):
        return {prefix[:-1]: content}
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple) and not prefix:  # as in [state_dict, optimizer]
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        return {}
    parts = (flattened(value, f"{prefix}{key}.") for key, value in content.items())
    return {key: value for part in parts for key, value in part.items()}


def _open_distributed(folder: Path, allow_pickle: bool) -> tuple[State, Callable[[State], State]]:
    """Only what is chosen gets read, so a backbone loads without a head of many gigabytes."""
    import torch.distributed.checkpoint as dcp

    if not (folder / ".metadata").is_file():
        raise ExportError(
            f"{folder} is a folder, but neither a distributed checkpoint, with .metadata, nor "
            "sharded safetensors, with an index."
        )
    problem = f"The distributed checkpoint {folder} is incomplete", "Copy the whole folder."
    with explained(*problem):
        if not allow_pickle:
            with (folder / ".metadata").open("rb") as file:
                _MetadataUnpickler(file).load()
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        stored = {  # memory that is never written to costs nothing
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata) and not key.startswith("optim")
        }

    def fetch(chosen: State) -> State:
        wanted = set(map(id, chosen.values()))
        with explained(*problem), warnings.catch_warnings(action="ignore"):  # of no process group
            try:
                state = {key: value for key, value in stored.items() if id(value) in wanted}
                dcp.load(state, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
            except dcp.CheckpointException as error:  # not an Exception, and it hides the cause
                raise next(iter(error.failures.values()))[0] from error
        return chosen

    if (key := "trainops_checkpoint_version") in stored:
        if fetch({key: stored[key]})[key] > _CHECKPOINT_VERSION:
            raise ExportError(f"A newer trainops wrote {folder}. Upgrade trainops to read it.")
        del stored[key]
    return stored, fetch


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads a distributed checkpoint's index with plain pickle, so this vets it first."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.serialization", "pathlib", "pathlib._local") or (
            module.startswith("torch.distributed.checkpoint.")
        ):
            found = super().find_class(module, name)
            is_record = module.endswith(".metadata") and getattr(found, "__module__", "") == module
            plain = ("Size", "_get_layout", "PosixPath", "WindowsPath", "_StorageInfo")
            if "." not in name and (is_record or name in plain or isinstance(found, torch.dtype)):
                return found
        raise ExportError(f"The checkpoint's index needs to unpickle {module}.{name}. {_OPT_IN}")
