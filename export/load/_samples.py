"""The one source of data: samples that fit a graph's inputs, and can be read again and again."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from ..core._errors import ExportError, explained, listing
from ..core._files import PathLike
from ..graph._pipeline import PICTURES, Fit
from ..report import TensorSpec
from ._columns import Column, labels_in, open_columns, open_file, possible_inputs
from ._data_sets import is_description, list_data_set
from ._fit import Size
from ._images import ImageFolder, open_picture
from ._inputs import Inputs, Tensors, as_tensor, check_size, with_batch
from ._preprocessing import flags_of, preprocessing_for

Data = Inputs | PathLike | ImageFolder
MAX_BATCH = 16
VALUES_PER_BATCH = 2**20  # of the input; every layer of one batch is held in memory
_USUAL_SIDE = 256  # of a picture, where only its transform knows


class Batch(NamedTuple):
    inputs: Tensors
    samples: int = 0  # the first so many are the user's; the rest only fill it up
    labels: np.ndarray | None = None
    indices: Sequence[int] = ()


@dataclass
class Samples:
    specs: list[TensorSpec]
    batched: list[str]  # the inputs that have one entry for each sample
    fetch: Callable[[int], Tensors]  # one sample, as a batch of one
    order: np.ndarray
    labels: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)  # the folders that gave the labels
    description: str = ""
    notes: list[str] = field(default_factory=list)
    is_example: bool = False  # made up, or given only for its shapes: real inputs reach further
    source: Path | None = None  # the folder or description of pictures
    files: list[str] = field(default_factory=list)
    fit: Fit | None = None  # how they become the input, if that is known

    def __len__(self) -> int:
        return len(self.order)

    def split(self, count: int) -> tuple[Self, Self]:
        """`count` samples and the rest, drawn with a fixed seed: folders come sorted by class."""
        order = np.random.default_rng(0).permutation(self.order)
        return replace(self, order=order[:count]), replace(self, order=order[count:])

    def batches(self, takes: Callable[[int], bool] = lambda size: True) -> Iterator[Batch]:
        """`takes` says which sizes a dynamic batch may have."""
        if not self.batched:
            yield Batch(self.fetch(0), 1, None, [0])
            return
        axis = next(spec.shape[0] for spec in self.specs if spec.name == self.batched[0])
        sizes = [axis] if isinstance(axis, int) else [n for n in range(1, 1025) if takes(n)] or [1]
        pending: list[tuple[int, Tensors]] = []
        most = 0
        for index in self.order:
            sample = self.fetch(int(index))
            if pending and (len(pending) == most or _shapes(sample) != _shapes(pending[0][1])):
                yield self._joined(pending, sizes)
                pending = []
            if not pending:
                fitting = VALUES_PER_BATCH // sum(sample[name].numel() for name in self.batched)
                wanted = max(2, min(fitting, MAX_BATCH))
                most = max((n for n in sizes if n <= wanted), default=sizes[0])
            pending.append((int(index), sample))
        # A lone last sample gets company: statistics of the batch need two.
        yield self._joined(pending, [n for n in sizes if n > 1 or len(self) == 1] or sizes)

    def _joined(self, pending: list[tuple[int, Tensors]], sizes: list[int]) -> Batch:
        indices, samples = zip(*pending, strict=True)
        inputs = samples[0] | {n: torch.cat([s[n] for s in samples]) for n in self.batched}
        size = next(size for size in sizes if size >= len(samples))
        labels = None if self.labels is None else self.labels[list(indices)]
        return Batch(with_batch(inputs, self.batched, size), len(samples), labels, indices)


def open_samples(
    data: Data | Samples,
    specs: Sequence[TensorSpec],
    model: nn.Module | None = None,
    size: Size | None = None,
    usual_fit: str = "crop",
) -> Samples:
    """`model` may declare how pictures are prepared. `size` is theirs, if `specs` are open."""
    if isinstance(data, Samples):
        return replace(data, specs=list(specs))
    if folder := as_folder(data):
        return _from_pictures(folder, list(specs), model, size, usual_fit)
    if isinstance(data, str | os.PathLike):
        return replace(_from_columns(open_file(data), list(specs)), description=str(data))
    return _from_columns(open_columns(data), list(specs))


def as_folder(data: Any) -> ImageFolder | None:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        return ImageFolder(data) if path.is_dir() or is_description(path) else None
    return data if isinstance(data, ImageFolder) else None


def _from_pictures(
    folder: ImageFolder,
    specs: list[TensorSpec],
    model: nn.Module | None,
    size: Size | None,
    usual_fit: str,
) -> Samples:
    if [(spec.name, spec.dtype, spec.shape[3:]) for spec in specs] == [(PICTURES, "uint8", [3])]:
        if flags := flags_of(folder) + ["transform"] * bool(folder.transform):
            raise ExportError(f"The file prepares pictures itself. Leave out {', '.join(flags)}.")
        return _listed(folder, specs[0], _USUAL_SIDE, np.array, "as they are")
    if len(specs) != 1 or len(specs[0].shape) != 4 or "float" not in specs[0].dtype:
        raise ExportError(
            "Pictures suit one floating-point input of (batch, channels, height, width), not "
            f"{', '.join(map(str, specs))}. Give --data as a file of prepared arrays."
        )
    spec = specs[0]
    channels, height, width = (n if isinstance(n, int) else None for n in spec.shape[1:])
    size = (height, width) if height and width else folder.size or size
    check_size([channels or 3, *(size or ())])
    side = max(*(size or (_USUAL_SIDE,)), folder.resize or 0)
    preprocessing = preprocessing_for(folder, model, channels, size, usual_fit)
    samples = _listed(folder, spec, side, preprocessing.apply, preprocessing.description)
    return replace(samples, fit=preprocessing.fit)


def _listed(
    folder: ImageFolder, spec: TensorSpec, side: int, prepare: Callable[[Any], Any], how: str
) -> Samples:
    found = list_data_set(source := Path(folder.path).expanduser())

    def fetch(index: int) -> Tensors:
        picture = open_picture(found.files[index], side)
        with explained(f"Cannot prepare {found.files[index]}"):
            return {spec.name: _fitted(as_tensor(prepare(picture))[None], spec)}

    samples = Samples([spec], [spec.name], fetch, np.arange(len(found.files)), notes=found.notes)
    samples.description = f"{len(samples):,} pictures in {folder.path}: {how}"
    samples.source, samples.files = source, found.files
    if found.classes:
        samples.labels, samples.classes = np.array(found.labels), found.classes
    return samples


def _from_columns(columns: dict[str, Column] | list[Column], specs: list[TensorSpec]) -> Samples:
    inputs = dict(zip((spec.name for spec in specs), _in_order(columns, specs), strict=True))
    for spec in specs:
        shape = inputs[spec.name].shape
        check_size(shape[len(shape) == len(spec.shape) :])
        if len(shape) == len(spec.shape) - 1:  # one sample, with no batch axis
            inputs[spec.name] = open_columns(as_tensor(inputs[spec.name].read(...))[None])[0]  # type: ignore[index]
        _check_shape(inputs[spec.name].shape, spec)
    leading = [spec for spec in specs if spec.shape]
    count = inputs[leading[0].name].shape[0] if leading else 1
    batched = [
        spec.name
        for spec in leading
        if spec.shape[0] == leading[0].shape[0]
        or (spec.shape[0] == f"{spec.name}_0" and inputs[spec.name].shape[0] == count)
    ]
    if not count:
        raise ExportError(f"The data for {leading[0].name} is empty.")
    for name in batched:
        if (other := inputs[name].shape[0]) != count:
            raise ExportError(f"{batched[0]} has {count} samples, but {name} has {other}.")

    def fetch(index: int) -> Tensors:
        parts = {name: slice(index, index + 1) for name in batched}
        read = (inputs[spec.name].read(parts.get(spec.name, ...)) for spec in specs)
        return {s.name: _fitted(as_tensor(x), s) for s, x in zip(specs, read, strict=True)}

    fetch(0)  # what does not fit is refused before any work
    named = columns if isinstance(columns, Mapping) else {}
    spare = {name: column for name, column in named.items() if column not in inputs.values()}
    labels, notes = labels_in(spare, count)
    return Samples(specs, batched, fetch, np.arange(count), labels, notes=notes)


def _in_order(columns: dict[str, Column] | list[Column], specs: list[TensorSpec]) -> list[Column]:
    names = [spec.name for spec in specs]
    if not isinstance(columns, Mapping):
        values = columns
    elif set(names) <= set(columns):
        values = [columns[name] for name in names]
    elif len(names) == 1 and len(found := _fitting(possible_inputs(columns), specs[0])) == 1:
        values = found
    elif all(re.fullmatch(r"arr_\d+", key) for key in columns):
        values = list(columns.values())
    else:
        raise ExportError(
            f"The data holds {listing(list(columns), 6)}, but the model's inputs are named "
            f"{', '.join(names)}. Save the arrays under those names, and any labels as 'labels'."
        )
    if len(values) != len(specs):
        raise ExportError(
            f"The model takes {len(specs)} inputs ({listing(names)}), not {len(values)}. "
            "If the data holds labels too, save them under the name 'labels'."
        )
    return values


def _fitting(columns: Mapping[str, Column], spec: TensorSpec) -> list[Column]:
    """Beside an input there may be indices or weights, which have fewer axes."""
    fitting = [column for column in columns.values() if len(column.shape) == len(spec.shape)]
    return fitting or list(columns.values())


def _check_shape(shape: Sequence[int], spec: TensorSpec) -> None:
    sizes = zip(spec.shape[1:], shape[1:], strict=False)
    if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in sizes):
        raise ExportError(f"An input of shape {list(shape)} does not fit {spec}.")


def _fitted(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    _check_shape(tensor.shape, spec)
    if tensor.is_floating_point() != ("float" in spec.dtype):
        raise ExportError(
            f"An input of type {str(tensor.dtype).removeprefix('torch.')} does not fit {spec}. "
            "Prepare the data as the model gets it."
        )
    return tensor if tensor.is_floating_point() else tensor.to(getattr(torch, spec.dtype))


def _shapes(sample: Tensors) -> list[torch.Size]:
    return [x.shape for x in sample.values()]
