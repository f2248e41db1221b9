"""Chooses each activation's range by the error that it makes: clipping against rounding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph._nodes import op_type, readers
from ..passes.quantise._grid import Grid
from ._observe import Seen

_BINS = 4096
_SHARES = np.geomspace(1, 1 / 32, 81)  # of the largest value
# Beyond these, the function no longer tells its inputs apart.
_FLAT_OUTSIDE = {
    frozenset(["HardSwish"]): (-3, np.inf),
    frozenset(["Sigmoid"]): (-9, 9),
    frozenset(["Gelu"]): (-4, np.inf),
}
_SILU = (-8, np.inf)


def best_grid(values: Sequence[ir.Value], seen: Mapping[ir.Value, Seen], dtype: Any) -> Grid:
    """One grid for values that must share it, with the least squared error over them all."""
    spans = [span_that_matters(value) for value in values]
    parts = [_histogram(seen[value], *span) for value, span in zip(values, spans, strict=True)]
    points, weights = (np.concatenate([part[index] for part in parts]) for index in (0, 1))
    low, high = min(part[2] for part in parts), max(part[3] for part in parts)

    def error(ends: tuple[float, float]) -> float:
        return float(weights @ (Grid.over(*ends, dtype).rounded(points) - points) ** 2)

    ends = min(((low * share, high * share) for share in _SHARES), key=error)
    if dtype == np.uint8 and low < 0 < high:
        ends = min(((low * share, ends[1]) for share in _SHARES), key=error)
        ends = min(((ends[0], high * share) for share in _SHARES), key=error)
    room = max(seen[value].headroom for value in values)
    least, most = min(span[0] for span in spans), max(span[1] for span in spans)
    return Grid.over(float(max(ends[0] * room, least)), float(min(ends[1] * room, most)), dtype)


def _histogram(
    seen: Seen, least: float, most: float
) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Points, their shares, and the two ends. Zeros are left out, as every grid has them.

    The next sample may go beyond all that were seen. So each channel gets one more value, as far
    out as the spread of its largest ones suggests.
    """
    beyond = (np.stack([seen.low, seen.high]) * (1 + seen.spread / 2)).ravel().clip(least, most)
    low, high = min(float(beyond.min()), 0), max(float(beyond.max()), 0)
    x = np.clip(seen.rows[seen.rows != 0], least, most).astype(np.float64)
    bins = ((x - low) * (_BINS / (high - low or 1))).astype(np.int64).clip(0, _BINS - 1)
    counts, sums = np.bincount(bins, minlength=_BINS), np.bincount(bins, x, _BINS)
    used, rare = counts > 0, np.full(len(beyond), 2 / (seen.count * len(beyond)))
    points = np.concatenate([sums[used] / counts[used], beyond])
    return points, np.concatenate([counts[used] / seen.rows.size, rare]), low, high


def span_that_matters(value: ir.Value) -> tuple[float, float]:
    nodes = {op_type(node): node for node, _ in readers(value)}
    if len(nodes) != len(readers(value)):
        return -np.inf, np.inf
    if nodes.keys() == {"Sigmoid", "Mul"} and nodes["Sigmoid"].outputs[0] in nodes["Mul"].inputs:
        return _SILU
    return _FLAT_OUTSIDE.get(frozenset(nodes), (-np.inf, np.inf))
