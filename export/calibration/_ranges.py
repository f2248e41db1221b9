"""Chooses each activation's range by the error that it makes: clipping against rounding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph._nodes import attribute, op_type, readers
from ..passes.quantise._gates import own_gate
from ..passes.quantise._grid import Grid
from ..passes.quantise._placement import clip_of
from ._observe import Seen

_BINS = 4096
_SHARES = np.geomspace(1, 1 / 32, 81)  # of the largest value
_RISK, _MOST_ROOM = 4e-5, 8  # of the outputs' variance, for a light tail
# Beyond these, the function no longer tells its inputs apart.
_FLAT_OUTSIDE = {"HardSwish": (-3, np.inf), "Sigmoid": (-9, 9), "Gelu": (-4, np.inf)}
_LOWEST, _LOWEST_SILU = {"Gelu": -0.171, "HardSwish": -0.375}, -0.279
GATE_REACH = 6.5  # beyond it, a sigmoid of 8 bits is 0 or 1


def best_grid(values: Sequence[ir.Value], seen: Mapping[ir.Value, Seen], dtype: Any) -> Grid:
    """One grid for values that must share it, with the least squared error over them all."""
    parts = [_histogram(seen[value]) for value in values]
    points, weights = (np.concatenate([part[index] for part in parts]) for index in (0, 1))
    low, high = min(part[2] for part in parts), max(part[3] for part in parts)

    def error(ends: tuple[float, float]) -> float:
        return float(weights @ (Grid.over(*ends, dtype).rounded(points) - points) ** 2)

    ends = min(((low * share, high * share) for share in _SHARES), key=error)
    if dtype == np.uint8 and low < 0 < high:
        ends = min(((low * share, ends[1]) for share in _SHARES), key=error)
        ends = min(((ends[0], high * share) for share in _SHARES), key=error)
    room = max(seen[value].headroom for value in values)
    if sensitivity := sum(seen[value].sensitivity.sum() for value in values):
        # Widened by k, rounding costs harm * k^2, and clipping unseen samples risk / k^2.
        harm = sensitivity * Grid.over(*ends, dtype).step ** 2 / 12
        room = max(min((_RISK * room / harm) ** 0.25, room**3, _MOST_ROOM), 1)
    least, most = min(seen[v].least.min() for v in values), max(seen[v].most.max() for v in values)
    grid = Grid.over(float(max(ends[0] * room, least)), float(min(ends[1] * room, most)), dtype)
    return within_clips(grid, values)


def within_clips(grid: Grid, values: Iterable[ir.Value]) -> Grid:
    for ends in filter(None, map(clip_of, values)) if grid.dtype == np.uint8 else ():
        grid = grid.within(*ends)
    return grid


def _histogram(seen: Seen) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Points, their shares, and the two ends. Zeros are left out, as every grid has them.

    The next sample may go beyond all that were seen. So each channel gets one more value, as far
    out as the spread of its largest ones suggests.
    """
    beyond = np.stack([seen.low, seen.high]) * (1 + seen.spread / 2)
    beyond = beyond.clip(seen.least, seen.most).ravel()
    low, high = min(float(beyond.min()), 0), max(float(beyond.max()), 0)
    x = seen.rows[seen.rows != 0].astype(np.float64)
    bins = ((x - low) * (_BINS / (high - low or 1))).astype(np.int64).clip(0, _BINS - 1)
    counts, sums = np.bincount(bins, minlength=_BINS), np.bincount(bins, x, _BINS)
    used, rare = counts > 0, np.full(len(beyond), 2 / (seen.count * len(beyond)))
    points = np.concatenate([sums[used] / counts[used], beyond])
    return points, np.concatenate([counts[used] / seen.rows.size, rare]), low, high


def span_that_matters(value: ir.Value) -> tuple[float, float]:
    """The values that it can take, and that its readers tell apart."""
    nodes = [node for node, _ in readers(value)]
    gate = next(filter(None, map(own_gate, nodes)), None)
    if len(nodes) == 2 and gate in nodes and gate:
        return -GATE_REACH if gate.op_type == "Sigmoid" else _span_of(gate)[0], np.inf
    if op_type(value.producer()) == "Sigmoid":
        return 0, 1
    if (producer := value.producer()) and (gate := own_gate(producer)):
        return _LOWEST_SILU if gate.op_type == "Sigmoid" else _lowest_with(gate), np.inf
    if op_type(producer) in _LOWEST:
        return _LOWEST[op_type(producer)], np.inf
    return clip_of(value) or (_span_of(nodes[0]) if len(nodes) == 1 else (-np.inf, np.inf))


def _lowest_with(gate: ir.Node) -> float:
    """Of x * gate(x). The parabola is lowest halfway from the hard sigmoid's foot to 0."""
    return min(_span_of(gate)[0], -1e-9) * max(attribute(gate, "beta", 0.5), 1e-9) / 4


def _span_of(node: ir.Node) -> tuple[float, float]:
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    if op_type(node) == "HardSigmoid" and slope > 0:
        return -offset / slope, (1 - offset) / slope
    return _FLAT_OUTSIDE.get(op_type(node), (-np.inf, np.inf))
