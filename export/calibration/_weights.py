"""Rounds a layer's weight, and corrects its bias for what both roundings shift on average."""

from typing import Any

import numpy as np

from ..graph._nodes import attribute
from ..passes.fold._conv import padding
from ..passes.quantise._grid import FP8, Grid, Scheme, codes, storable
from ..passes.quantise._insert import RoundedWeight
from ..passes.quantise._layers import Layer
from ._feedback import round_with_feedback
from ._observe import Seen

_BIAS_CODES = 2**30  # int32, with room for the products


def round_layer(
    layer: Layer, seen: Seen, grid: Grid, scheme: Scheme, float_type: Any
) -> tuple[RoundedWeight, float]:
    """Also returns the noise that this adds to the layer's output, over its signal."""
    exact, bias, by_group = layer.matrix(), layer.bias(), (layer.groups, -1)
    limit = scheme.weight_limit(layer.is_depthwise)
    steps = np.abs(exact).max((2, 3)).ravel() / limit
    if scheme.for_cpu:  # a nearly silent channel's bias must still fit
        steps = np.maximum(steps, np.abs(bias) / (grid.step * _BIAS_CODES))
    steps = storable(np.where(steps > 0, steps, 1), float_type)
    each = steps.astype(np.float32).reshape(layer.groups, -1, 1, 1)
    dtype, in_steps = FP8 if scheme.precision == "fp8" else np.int8, exact / each

    def nearest(x: np.ndarray) -> np.ndarray:
        x = np.minimum(np.maximum(x, -limit), limit)
        return x.astype(FP8).astype(np.float32) if dtype == FP8 else np.rint(x)

    if layer.node.op_type != "ConvTranspose":  # whose taps do not read neighbours
        in_steps = round_with_feedback(in_steps, _offsets(layer), seen, nearest)
    stored = codes(in_steps, dtype)
    rounded = stored.astype(np.float32) * each

    errors = grid.rounded(seen.rows) - seen.rows
    mean, shift = seen.mean.reshape(by_group), errors.mean(0).reshape(by_group)
    taps = _coverage(layer, seen.shape)
    drift = _through((rounded - exact) @ taps, mean) + _through(rounded @ taps, shift)
    corrects = layer.bias_place() is not None and layer.node.op_type != "ConvTranspose"

    energy, variance = np.square(exact) @ taps, seen.rows.var(0).reshape(by_group)
    noise = _through(energy, errors.var(0).reshape(by_group)).sum()
    # Plain rounding bounds the weights' part: with feedback, their errors cancel in the sum.
    noise += _through(np.square(nearest(exact / each) * each - exact) @ taps, variance).sum()
    harm = float(np.sqrt(noise / (_through(energy, variance).sum() or 1)))
    corrected = bias - drift if corrects else None
    return RoundedWeight(layer.from_matrix(stored), steps, layer.axis, corrected), harm


def _through(matrix: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return np.einsum("goi,gi->go", matrix, inputs).ravel().astype(np.float64)


def _offsets(layer: Layer) -> np.ndarray:
    kernel = layer.weight.shape[2:] or (1,)
    return np.argwhere(np.ones(kernel)) * np.array(attribute(layer.node, "dilations", 1))


def _coverage(layer: Layer, shape: tuple[int, ...]) -> np.ndarray:
    """For each tap, the share of positions at which it reads the input and not the padding."""
    kernel, shares = layer.weight.shape[2:], np.ones(1, np.float32)
    if layer.node.op_type != "Conv" or (pads := padding(layer.node, kernel)) is None:
        return np.ones(layer.matrix().shape[3], np.float32)
    strides, dilations = (
        attribute(layer.node, n, [1] * len(kernel)) for n in ("strides", "dilations")
    )
    for size, taps, (before, after), stride, dilation in zip(
        shape[2:], kernel, pads.T, strides, dilations, strict=True
    ):
        starts = np.arange(-before, size + after - dilation * (taps - 1), stride)
        places = starts + dilation * np.arange(taps)[:, None]
        shares = np.outer(shares, ((places >= 0) & (places < size)).mean(1)).ravel()
    return shares.astype(np.float32)
