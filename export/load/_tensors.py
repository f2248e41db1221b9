"""Reads files of tensors without running code from them."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainops.storage._checkpoint import VERSION_KEY, Checkpoint
from trainops.storage._files import DamagedCheckpointError, read_file
from trainops.storage._pickles import UntrustedError

from ..core._errors import ExportError, explained
from ..core._files import existing_file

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
    with _reading(path, _OPT_IN if what == "checkpoint" else "Save plain tensors."):
        return read_file(path, trusted=allow_pickle, mapped=what != "checkpoint")  # data is large


@contextlib.contextmanager
def _reading(path: Path, fix: str = _OPT_IN) -> Iterator[None]:
    with explained(f"{path} cannot be read"):
        try:
            yield
        except UntrustedError as error:
            raise ExportError(f"{path} needs to unpickle {error.name}. {fix}") from error
        except DamagedCheckpointError as error:
            raise ExportError(f"{error} Copy it again, whole.") from error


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
    if not (folder / ".metadata").is_file():
        raise ExportError(
            f"{folder} is a folder, but neither a distributed checkpoint, with .metadata, nor "
            "sharded safetensors, with an index."
        )
    with _reading(folder), Checkpoint(folder, allow_pickle) as checkpoint:
        stored = {
            key: torch.empty(checkpoint.shape(key), dtype=checkpoint.dtype(key), device="meta")
            for key in filter(checkpoint.is_tensor, checkpoint.entries)
            if not key.startswith("optim") and key != VERSION_KEY
        }
        if VERSION_KEY in checkpoint.entries:
            stored = {key: value for key, value in stored.items() if "._extra_state" not in key}
            for name, value in checkpoint.tree("model")[0].items():
                if name.endswith("_extra_state"):
                    stored[f"model.{name}"] = checkpoint.filled(value)
    unread = {id(value): key for key, value in stored.items() if getattr(value, "is_meta", False)}

    def fetch(chosen: State) -> State:
        with _reading(folder), checkpoint:
            return {
                name: checkpoint.tensor(unread[id(value)]) if id(value) in unread else value
                for name, value in chosen.items()
            }

    return stored, fetch
