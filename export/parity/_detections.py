"""Compares outputs whose rows were picked by the data: their number and order change with rounding.

The outputs that describe the same rows, such as boxes, scores and labels, form one table. Each row
needs a partner in the other table. Rows may lack one only as far as they do in the model itself,
when its arithmetic is shaken.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from ..report import Comparison
from ..runtimes._backend import Arrays
from ._tolerance import FEW_VALUES, MAX_TOLERANCE, tolerance_for

MAX_ROWS = 20_000  # each is held against every other
_UNSTEADY = 2  # times the rows that the model itself loses
_MOVED = 4  # tolerances: further off, it is another row
_FACTORS, _ENOUGH_ROWS = (1.0, 1.1, 1 / 1.1), 1024


def tables_in(outputs: Arrays, names: Iterable[str], batch: int) -> list[tuple[list[str], int]]:
    """The names in each table, and the axis of its rows: 1 if there is a table for each sample."""
    tables = defaultdict(list)
    for name in (name for name in names if outputs[name].ndim):
        shape, sample = outputs[name].shape, re.match(r"output_\d+_(?=\D)", name)
        axis = int(not sample and len(shape) > 1 and shape[0] == batch)
        if shape[axis] <= MAX_ROWS:
            tables[sample and sample[0], axis, shape[axis]].append(name)
    return [(names, axis) for (_, axis, _), names in tables.items()]


def compare_table(
    names: list[str],
    axis: int,
    actual: Arrays,
    expected: Arrays,
    others: Callable[[int], Arrays],
    looks: int,
    precision: str,
    tolerance: float | None,
    count: str = "",
) -> tuple[list[Comparison], int] | None:
    """A result for each name, and the rows without a partner. None if they form no such table, or
    if their rows have fixed places.

    `others(0)` is the model at the artifact's precision, and later ones are shaken. `count` names
    the output that says how many rows of each sample are no padding.
    """
    if not _fits(actual, expected, names, axis):
        return None
    scales = [_scales(expected[name], axis) for name in names]

    def matched(outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """For each row of both tables, its distance to the nearest of the other's."""
        mine, theirs = (_real_rows(x, names, axis, scales, count) for x in (outputs, expected))
        pairs = [_nearest(a, b) for a, b in zip(mine, theirs, strict=True)]
        return np.concatenate([p[0] for p in pairs]), np.concatenate([p[1] for p in pairs])

    if tolerance is None:
        own = matched(others(0))[1] if _fits(others(0), expected, names, axis) else np.zeros(0)
        own = own[own < MAX_TOLERANCE]
        # The median passes over rows that changed places, and is a few times below the largest.
        tolerance = tolerance_for(4 * float(np.median(own)) if own.size else 0, precision, 1000)

    def in_place(outputs: Arrays, limit: float) -> bool:
        if not _fits(outputs, expected, names, axis):
            return False
        mine, theirs = (_rows(side, names, axis, scales) for side in (outputs, expected))
        return mine.shape == theirs.shape and bool((np.abs(mine - theirs) <= limit).all())

    # Logits also follow a top-k, in a mixture of experts. Their order is no matter of rounding.
    keys = _sort_keys(expected, keyed := ["scores"] if count else names, axis)
    if not count and not keys.any():
        limit = min(_MOVED * tolerance, MAX_TOLERANCE)
        if in_place(actual, tolerance) or all(in_place(others(n), limit) for n in range(looks)):
            return None
    distances = np.concatenate(matched(actual))
    alone, excused = int((distances > tolerance).sum()), 0

    def is_excused() -> bool:
        # In 8 bits, a picture's only object may lie at the threshold.
        may_vanish = precision in ("int8", "fp8") and alone <= min(excused, FEW_VALUES)
        return alone <= _UNSTEADY * excused and (may_vanish or not 0 < alone == len(distances))

    for look in range(looks):
        if not is_excused() and _fits(others(look), expected, names, axis):
            excused = max(excused, int((np.concatenate(matched(others(look))) > tolerance).sum()))
    problem = ""
    if not is_excused():
        problem = (
            f"{alone} of {len(distances)} rows have no partner, where rounding loses {excused}"
        )
    elif count and _padding_is_used(actual, names, count):
        problem = "its padding is not zeros"
    elif keys.any() and not (keys & _sorting(actual, keyed, axis)).any():
        problem = "its rows are no longer sorted"
    error = None if problem else float(distances[distances <= tolerance].max(initial=0))
    return [Comparison(n, error, tolerance, problem) for n in filter(None, [*names, count])], alone


class Scale:
    """Whether the rows fit better with one output as it is than a tenth larger or smaller.

    Where rounding loses many rows, so much is excused that the rows alone would not tell.
    """

    def __init__(self) -> None:
        self._distances = np.zeros((len(_FACTORS), 0))
        self.is_sharp = False  # every row had a partner, well within a tenth

    def add(
        self, name: str, names: list[str], axis: int, actual: Arrays, expected: Arrays, count: str
    ) -> None:
        if self._distances.shape[1] < _ENOUGH_ROWS:
            scales, found = [_scales(expected[other], axis) for other in names], []
            for factor in _FACTORS:
                sides = {**actual, name: actual[name] * factor}, expected
                mine, theirs = (_real_rows(x, names, axis, scales, count) for x in sides)
                pairs = zip(mine, theirs, strict=True)
                distances = np.concatenate([_nearest(a, b)[1] for a, b in pairs])
                found.append(distances[np.isfinite(distances)])
            self._distances = np.concatenate([self._distances, found], axis=1)

    def _fit(self) -> float:
        """The typical distance as it is, over that of the better of the other two."""
        own, *others = np.median(self._distances, axis=1) if self._distances.size else np.ones(3)
        return float((own + 1e-30) / (min(others) + 1e-30))

    @property
    def is_right(self) -> bool:
        return self.is_sharp or self._fit() < 0.9

    @property
    def is_wrong(self) -> bool:
        return not self.is_sharp and self._distances.shape[1] >= FEW_VALUES and self._fit() > 2


def _fits(outputs: Arrays, expected: Arrays, names: list[str], axis: int) -> bool:
    def kind(x: np.ndarray) -> object:
        return x.ndim, x.shape[:axis], x.shape[axis + 1 :], x.dtype.kind == "f"

    alike = all(name in outputs and kind(outputs[name]) == kind(expected[name]) for name in names)
    sides = (side[name] for side in (outputs, expected) for name in names)
    is_one = alike and len({outputs[name].shape[axis] for name in names}) == 1
    return is_one and all(np.isfinite(x).all() for x in sides)


def _flat(x: np.ndarray, axis: int) -> np.ndarray:
    """(samples, rows, columns)."""
    x = x if axis else x[None]
    return x.reshape(*x.shape[:2], int(np.prod(x.shape[2:]))).astype(np.float64)


def _scales(x: np.ndarray, axis: int) -> np.ndarray:
    """Integers must be equal. A few columns, such as a box and its score, each have a scale."""
    peaks = np.abs(_flat(x, axis)).max((0, 1), initial=0)
    if x.dtype.kind != "f":
        return np.full_like(peaks, 1e-9)
    peaks = (
        peaks
        if len(peaks) <= 16 and _flat(x, axis)[..., 0].size >= 8
        else np.full_like(peaks, peaks.max(initial=0))
    )
    return np.where(peaks > 0, peaks, 1)


def _rows(outputs: Arrays, names: list[str], axis: int, scales: Sequence[np.ndarray]) -> np.ndarray:
    parts = (_flat(outputs[name], axis) / scale for name, scale in zip(names, scales, strict=True))
    return np.concatenate(list(parts), axis=2)


def _real_rows(
    outputs: Arrays, names: list[str], axis: int, scales: Sequence[np.ndarray], count: str
) -> list[np.ndarray]:
    rows = _rows(outputs, names, axis, scales)
    return [x[: outputs[count][index] if count else None] for index, x in enumerate(rows)]


def _padding_is_used(outputs: Arrays, names: list[str], count: str) -> bool:
    return any(outputs[name][i, n:].any() for name in names for i, n in enumerate(outputs[count]))


def _nearest(mine: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """No row is the partner of two, so one that is there twice shows."""
    found = np.full(len(mine), np.inf), np.full(len(theirs), np.inf)
    rows, free = torch.from_numpy(theirs), torch.ones(len(theirs), dtype=torch.bool)
    if len(mine) and len(theirs):
        own = torch.from_numpy(mine)
        closest = torch.cat([torch.cdist(part, rows, p=np.inf).amin(1) for part in own.split(512)])
        for index in closest.argsort()[: len(theirs)].tolist():
            distances = (rows - own[index]).abs().amax(1).masked_fill(~free, np.inf)
            free[partner := int(distances.argmin())] = False
            found[0][index] = found[1][partner] = float(distances[partner])
    return found


def _sorting(outputs: Arrays, names: list[str], axis: int) -> np.ndarray:
    """For each column, whether it falls and whether it rises."""
    steps = np.diff(np.concatenate([_flat(outputs[name], axis) for name in names], axis=2), axis=1)
    return np.stack([(steps <= 0).all((0, 1)), (steps >= 0).all((0, 1))])


def _sort_keys(outputs: Arrays, names: list[str], axis: int) -> np.ndarray:
    """The same, but only for floats that are not constant."""
    kinds = ([outputs[n].dtype.kind == "f"] * _flat(outputs[n], axis).shape[2] for n in names)
    found = _sorting(outputs, names, axis)
    return found & ~found.all(0) & np.concatenate(list(kinds)).astype(bool)
