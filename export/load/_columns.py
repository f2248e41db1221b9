"""Arrays of samples, in memory or in a file that is read one sample at a time."""

import shutil
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..core._errors import explained
from ..core._files import PathLike, existing_file, lasting_folder
from ._inputs import as_tensor, listed
from ._tensors import read_tensors

LABEL_NAMES = ("labels", "label", "targets", "target", "y")


@dataclass
class Column:
    shape: tuple[int, ...]
    read: Callable[[Any], Any]  # takes a slice of the first axis, or ... for everything


def open_columns(data: Any) -> dict[str, Column] | list[Column]:
    """By name where the data has names."""
    if isinstance(data, Mapping):
        return {str(name): _in_memory(value) for name, value in data.items()}
    return [_in_memory(value) for value in listed(data)]


def open_file(path: PathLike) -> dict[str, Column] | list[Column]:
    path = existing_file(path, "data file")
    with explained(f"Cannot read {path}", "It must hold plain arrays, as numpy.save writes."):
        if path.suffix.lower() == ".npy":
            return [_mapped(path)]
        if path.suffix.lower() == ".npz":
            return _unpacked(path)
    if path.suffix.lower() == ".safetensors":
        with explained(f"The data file {path} is cut short or of an unknown kind"):
            return {name: _slices(path, name) for name in _opened(path).keys()}  # noqa: SIM118
    return open_columns(read_tensors(path, "data file"))


def _in_memory(value: Any) -> Column:
    if not hasattr(value, "shape"):
        return Column((), lambda index: value)  # refused by name if it turns out to be an input
    return Column(tuple(value.shape), value.__getitem__)


def _mapped(path: Path, keep_alive: object = None) -> Column:
    def read(index: Any, _: object = keep_alive) -> np.ndarray:
        # A map that stayed open would keep each page that it has read.
        return np.array(np.load(path, mmap_mode="r")[index])

    return Column(np.load(path, mmap_mode="r").shape, read)


def _unpacked(path: Path) -> dict[str, Column]:
    """An archive cannot be read from the middle, so its arrays go to a scratch folder."""
    folder, columns = lasting_folder(), {}
    with zipfile.ZipFile(path) as archive:
        for index, member in enumerate(archive.namelist()):
            file = Path(folder.name, f"{index}.npy")
            with archive.open(member) as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
            columns[member.removesuffix(".npy")] = _mapped(file, folder)
    return columns


def _opened(path: Path) -> Any:
    return safetensors.safe_open(path, "pt")


def _slices(path: Path, name: str) -> Column:
    def read(index: Any) -> Any:
        file = _opened(path)
        return (file.get_tensor(name) if index is ... else file.get_slice(name)[index]).clone()

    return Column(tuple(_opened(path).get_slice(name).get_shape()), read)


def labels_in(columns: Mapping[str, Column], count: int) -> np.ndarray | None:
    """The column of class numbers, if there is one with a number for each sample."""
    for name in LABEL_NAMES:
        if name in columns and columns[name].shape in ((count,), (count, 1)):
            values = np.asarray(columns[name].read(...)).ravel()
            if values.dtype.kind in "iuf" and (values == np.round(values)).all():
                return as_tensor(values).long().numpy()
    return None
