"""Rounds a layer's weight, and corrects its bias for what both roundings shift on average."""

from typing import Any

import numpy as np

from ..graph._nodes import attribute, padding
from ..passes.quantise._grid import FP8, PAIR_LIMIT, Grid, Scheme, codes, storable
from ..passes.quantise._insert import RoundedWeight
from ..passes.quantise._layers import Layer
from ._feedback import round_with_feedback
from ._observe import Seen

_STRETCHES = np.linspace(1, 1.25, 48)
_BIAS_CODES = 2**30  # int32, with room for the products


def round_layer(
    layer: Layer, seen: Seen, grid: Grid | None, scheme: Scheme, float_type: Any
) -> RoundedWeight:
    """Without a `grid` for its input, the layer computes in floats."""
    exact, bias, by_group = layer.matrix(), layer.bias(), (layer.groups, -1)
    limit, rows = scheme.weight_limit, exact.reshape(len(bias), -1)
    steps = np.abs(rows).max(1) / limit
    if has_pairs := grid and scheme.limits_pairs(layer.is_depthwise) and rows.shape[1] > 1:
        for signed in rows, -rows:  # with a little room for the rounding
            steps = np.maximum(steps, np.partition(signed, -2)[:, -2:].sum(1) / (PAIR_LIMIT - 2))
    if grid and scheme.for_cpu:  # a nearly silent channel's bias must still fit
        steps = np.maximum(steps, np.abs(bias) / (grid.step * _BIAS_CODES))
    steps, among_taps = np.where(steps > 0, steps, 1), _among_taps(layer, seen)
    if layer.is_depthwise and scheme.precision == "int8":
        steps = _luckiest(rows, steps, among_taps, float_type)
    steps = storable(steps, float_type)
    each = steps.astype(np.float32).reshape(layer.groups, -1, 1, 1)
    dtype, in_steps = FP8 if scheme.precision == "fp8" else np.int8, exact / each

    def nearest(x: np.ndarray) -> np.ndarray:
        x = np.minimum(np.maximum(x, -limit), limit)
        return x.astype(FP8).astype(np.float32) if dtype == FP8 else np.rint(x)

    in_steps = round_with_feedback(in_steps, among_taps, seen, nearest)
    if has_pairs:
        in_steps = within_pair_limit(in_steps.reshape(rows.shape)).reshape(exact.shape)
    stored = codes(in_steps, dtype)
    rounded = stored.astype(np.float32) * each

    errors = (grid.rounded(seen.rows) if grid else seen.rows) - seen.rows
    mean, shift = seen.mean.reshape(by_group), errors.mean(0).reshape(by_group)
    taps = np.diag(among_taps)
    drift = _through((rounded - exact) @ taps, mean) + _through(rounded @ taps, shift)
    corrects = layer.bias_place() is not None and layer.node.op_type != "ConvTranspose"
    corrected = bias - drift if corrects else None
    return RoundedWeight(layer.from_matrix(stored), steps, layer.axis, corrected)


def _luckiest(
    rows: np.ndarray, steps: np.ndarray, among_taps: np.ndarray, float_type: Any
) -> np.ndarray:
    """A few weights lie much closer to the codes of some steps than to those of others."""
    candidates = storable(steps * _STRETCHES[:, None], float_type).astype(np.float32)[..., None]
    errors = np.rint(rows / candidates) * candidates - rows
    best = ((errors @ among_taps) * errors).sum(2).argmin(0)
    return candidates[best, np.arange(len(rows)), 0]


def round_table(table: np.ndarray, float_type: Any) -> RoundedWeight:
    """With a step for each row."""
    steps = np.abs(table).max(1) / 127
    steps = storable(np.where(steps > 0, steps, 1), float_type)
    return RoundedWeight(codes(table / steps[:, None], np.int8), steps, 0, None)


def within_pair_limit(rows: np.ndarray) -> np.ndarray:
    """The largest code of each sign stays, and the others give way to it."""
    for _ in range(2):
        largest = rows.argmax(1)[:, None]
        kept = np.take_along_axis(rows, largest, 1)
        rows = np.minimum(rows, PAIR_LIMIT - kept)
        np.put_along_axis(rows, largest, kept, 1)
        rows = -rows
    return rows


def _through(matrix: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return np.einsum("goi,gi->go", matrix, inputs).ravel().astype(np.float64)


def _among_taps(layer: Layer, seen: Seen) -> np.ndarray:
    """The covariance of what the taps read. On the diagonal, the share that is not padding."""
    kernel, found = layer.weight.shape[2:], np.ones((1, 1))
    if layer.node.op_type != "Conv" or (pads := padding(layer.node, kernel)) is None:
        return np.eye(layer.matrix().shape[3], dtype=np.float32)
    ones = [1] * len(kernel)
    strides, dilations = (attribute(layer.node, name, ones) for name in ("strides", "dilations"))
    for size, taps, (before, after), stride, dilation in zip(
        seen.shape[2:], kernel, pads.T, strides, dilations, strict=True
    ):
        offsets = dilation * np.arange(taps)[:, None]
        places = np.arange(-before, size + after - dilation * (taps - 1), stride) + offsets
        inside = ((places >= 0) & (places < size)).astype(float)
        both = inside @ inside.T / inside.shape[1]
        found = np.kron(found, both * seen.smoothness ** np.abs(offsets - offsets.T))
    return found.astype(np.float32)
