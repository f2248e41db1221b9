"""Arrays of samples, in memory or in a file that is read one sample at a time."""

import math
import shutil
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from ..core._errors import ExportError, explained
from ..core._files import PathLike, existing_file, lasting_folder
from ._images import is_picture
from ._inputs import MAX_ELEMENTS, check_size, listed
from ._tensors import read_tensors

_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_DESCRIPTIONS = (".jsonl", ".txt", ".csv", ".tsv", ".xml")
_ARCHIVES = (".zip", ".tgz", ".gz", ".7z", ".h5", ".hdf5", ".parquet", ".tfrecord", ".mat")


@dataclass
class Column:
    shape: tuple[int, ...]
    read: Callable[[Any], Any]  # takes a slice of the first axis, or ... for everything
    is_numeric: bool = True


def open_columns(data: Any) -> dict[str, Column] | list[Column]:
    """By name where the data has names."""
    if isinstance(data, Mapping):
        return {str(name): _in_memory(value) for name, value in data.items()}
    return [_in_memory(value) for value in listed(data)]


def check_data_file(path: PathLike) -> Path:
    path = existing_file(path, "data file")
    if (ending := path.suffix.lower()) in (*_DESCRIPTIONS, *_ARCHIVES) or is_picture(path.name):
        raise ExportError(
            f"--data takes no {ending} file, such as {path}. Give the folder that holds the "
            "pictures, a YOLO data.yaml, COCO's JSON, or prepared arrays in a .npy, .npz, .pt or "
            ".safetensors file."
        )
    return path


def open_file(path: PathLike) -> dict[str, Column] | list[Column]:
    path = check_data_file(path)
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
    if not hasattr(value, "shape"):  # refused by name if it turns out to be an input
        return Column((), lambda index: value, is_numeric=False)
    is_numeric = not isinstance(value, np.ndarray) or value.dtype.kind in "fiub"
    return Column(tuple(value.shape), value.__getitem__, is_numeric)


def _mapped(path: Path, keep_alive: object = None) -> Column:
    def read(index: Any, _: object = keep_alive) -> np.ndarray:
        # A map that stayed open would keep each page that it has read.
        return np.array(np.load(path, mmap_mode="r")[index])

    array = np.load(path, mmap_mode="r")
    return Column(array.shape, read, array.dtype.kind in "fiub")


def _unpacked(path: Path) -> dict[str, Column]:
    """An archive cannot be read from the middle, so its arrays go to a scratch folder."""
    folder, columns = lasting_folder(), {}
    with zipfile.ZipFile(path) as archive:
        needed = sum(member.file_size for member in archive.infolist())
        if needed > (free := shutil.disk_usage(folder.name).free):
            raise ExportError(
                f"{path} unpacks to {needed / 1e9:,.1f} GB, and the temporary folder has "
                f"{free / 1e9:,.1f} free. Set TMPDIR, or give fewer samples."
            )
        for index, member in enumerate(archive.namelist()):
            name, file = member.removesuffix(".npy"), Path(folder.name, f"{index}.npy")
            with archive.open(member) as source:
                shape, dtype = _header(source)
                if dtype.hasobject:  # which only pickle could read
                    columns[name] = Column(shape, lambda index: None, is_numeric=False)
                    continue
                check_size(shape[1:])
                source.seek(0)
                with file.open("wb") as target:
                    shutil.copyfileobj(source, target)
            columns[name] = _mapped(file, folder)
    return columns


def _header(file: Any) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _opened(path: Path) -> Any:
    return safetensors.safe_open(path, "pt")


def _slices(path: Path, name: str) -> Column:
    def read(index: Any) -> Any:
        file = _opened(path)
        return (file.get_tensor(name) if index is ... else file.get_slice(name)[index]).clone()

    return Column(tuple(_opened(path).get_slice(name).get_shape()), read)


def possible_inputs(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Neither labels nor text, such as the names of files."""
    found = {n: c for n, c in columns.items() if c.is_numeric and n.lower() not in _LABEL_NAMES}
    return found or dict(columns)


def labels_in(columns: Mapping[str, Column], count: int) -> tuple[np.ndarray | None, list[str]]:
    """A class number for each sample, or a note on why the data's labels give none."""
    notes = []
    for name in (name for wanted in _LABEL_NAMES for name in columns if name.lower() == wanted):
        if (labels := _class_numbers(columns[name], count)) is not None:
            return labels, []
        notes.append(
            f"No accuracy is given: {name!r} holds neither a class number nor a one-hot row for "
            f"each of the {count:,} samples."
        )
    return None, notes


def _class_numbers(column: Column, count: int) -> np.ndarray | None:
    if len(column.shape) > 2 or math.prod(column.shape) > MAX_ELEMENTS:
        return None
    try:
        given = column.read(...)
        if isinstance(given, np.ndarray) and column.is_numeric:
            given = given.astype(np.float64)  # torch takes no other byte order
        values = torch.as_tensor(given).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):  # text, or lists of several lengths
        return None
    if values.shape[:1] != (count,) or values.ndim > 2 or not values.equal(values.round()):
        return None
    if values.numel() == count:
        return values.ravel().long().numpy()
    is_one_hot = (values >= 0).all() and (values.sum(1) == 1).all()
    return values.argmax(1).numpy() if is_one_hot else None
