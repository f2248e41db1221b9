"""Reads files of tensors without running code from them."""

import argparse
import collections
import pathlib
import pickle
import re
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core._errors import ExportError, explained
from ..core._files import existing_file

_CHECKPOINT_VERSION = 1  # the newest that trainops.save_checkpoint writes
_OPT_IN = "If you trust the file, pass --allow-pickle: loading it can run any code."


def read_tensors(path: Path, what: str = "checkpoint", allow_pickle: bool = False) -> Any:
    """The content of a torch.save file, a safetensors file or a distributed checkpoint."""
    if path.is_dir():
        return _read_distributed(path, allow_pickle)
    with explained(f"The {what} {path} is cut short or of an unknown kind", "Copy it again."):
        with existing_file(path, what).open("rb") as file:
            start = file.read(24)
        if start.startswith(b"version https://git-lfs"):
            raise ExportError(f"{path} is only a Git LFS pointer. Run git lfs pull.")
        if start[8:9] == b"{":
            from safetensors.torch import load_file

            return load_file(path)
        try:
            with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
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
    if not isinstance(content, Mapping):
        return {}
    parts = (flattened(value, f"{prefix}{key}.") for key, value in content.items())
    return {key: value for part in parts for key, value in part.items()}


def _read_distributed(folder: Path, allow_pickle: bool) -> dict[str, torch.Tensor]:
    """Whole tensors, however they were sharded. Optimiser state and pickled objects are skipped."""
    import torch.distributed.checkpoint as dcp

    if not (folder / ".metadata").is_file():
        raise ExportError(f"{folder} is a folder, but not a distributed checkpoint: no .metadata.")
    with explained(f"The distributed checkpoint {folder} is incomplete", "Copy the whole folder."):
        if not allow_pickle:
            with (folder / ".metadata").open("rb") as file:
                _MetadataUnpickler(file).load()
        reader = dcp.FileSystemReader(folder)
        state = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata) and not key.startswith("optim")
        }
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that there is no process group
                dcp.load(state, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception, and it hides the cause
            raise next(iter(error.failures.values()))[0] from error
    if state.pop("trainops_checkpoint_version", 0) > _CHECKPOINT_VERSION:
        raise ExportError(f"A newer trainops wrote {folder}. Upgrade trainops to read it.")
    return state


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
