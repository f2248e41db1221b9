"""From uint8 pictures of any size to a network's pixels, in each library's own arithmetic."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...graph._builder import DOUBLE, FLOAT, INT64, Builder, Expr
from ...graph._pipeline import GREY, Fit
from .._filters import filter_matrix

_LUMA = np.array([19595, 38470, 7471], np.float32)  # Pillow's, of 65,536


class Axis(NamedTuple):
    """A picture's `length` pixels become `resized`. The network's first of those is `start`."""

    length: Expr
    resized: Expr
    start: Expr  # negative behind a letterbox's bar
    size: Any  # of the network's input


def fitted(g: Builder, pictures: Expr, fit: Fit) -> tuple[Expr, list[Axis]]:
    """(batch, channels, height, width) from 0 to 255, and where the picture lies in it."""
    x = pictures.to(FLOAT)  # TensorRT can do nothing else with bytes
    rows, columns = axes = _axes(g, x.size(1), x.size(2), fit)
    if len(fit.mean) == 1:
        x = g.Floor((g.ReduceSum(x * _LUMA, [3]) + 32768.0) / 65536.0)
    if fit.library in ("pillow", "transformers"):  # columns first, and bytes after each pass
        x = _bytes(g, x.permute(0, 3, 1, 2) @ _smoothing(g, columns, fit).permute(1, 0))
        x = _bytes(g, _smoothing(g, rows, fit) @ x)
    else:
        blend = _as_opencv_blends if fit.library == "opencv" else _as_torch_blends
        x = blend(g, x, rows, columns).permute(0, 3, 1, 2)
    if fit.mode == "letterbox":
        inside = [(_places(g, axis) >= 0) & (_places(g, axis) < axis.resized) for axis in axes]
        for flags in inside[0].unsqueeze(1), inside[1]:
            x = g.Where(flags, x, float(GREY))
    return x, axes


def _axes(g: Builder, height: Expr, width: Expr, fit: Fit) -> list[Axis]:
    lengths, found = (height, width), []
    for axis, resized in enumerate(_resized(g, lengths, fit)):
        size = fit.size[axis] if fit.size else resized
        if fit.mode == "letterbox":
            start = 0 - (size - resized) // 2
        else:
            start = (spare := resized - size) // 2
            if fit.library != "transformers":  # half a pixel rounds to even
                start = start + (spare % 2) * (start % 2)
        found.append(Axis(lengths[axis], resized, start, size))
    return found


def _resized(g: Builder, lengths: tuple[Expr, Expr], fit: Fit) -> list[Expr]:
    """Where a library computes in doubles, their rounding decides on the last pixel."""
    short, long = g.Min(*lengths), g.Max(*lengths)
    wide = [length.to(DOUBLE) for length in lengths]
    if fit.mode == "stretch" or len(fit.resize) == 2:
        return [g.of(size) for size in fit.resize or fit.size or ()]
    if fit.size and fit.mode == "letterbox":
        scale = g.Min(*(np.float64(size) / n for size, n in zip(fit.size, wide, strict=True)))
        return [g.Max(g.Round(n * scale).to(INT64), 1) for n in wide]
    if fit.size:
        ratios = [*zip(fit.size, lengths, strict=True), *((side, short) for side in fit.resize)]
        return [g.Max(*(n * new // old for new, old in ratios)) for n in lengths]
    side = fit.resize[0]
    found = [n * side // short for n in lengths]
    if fit.longest is None:
        return found
    longest = np.float64(fit.longest)
    if fit.library == "torch":
        scale = g.Min(np.float64(side) / short.to(DOUBLE), longest / long.to(DOUBLE))
        found = [g.Floor(n * scale).to(INT64) for n in wide]
    else:
        exact = longest * short.to(DOUBLE) / long.to(DOUBLE)
        new_short = g.Round(exact).to(INT64)
        new_long = g.Floor(exact * long.to(DOUBLE) / short.to(DOUBLE)).to(INT64)
        new_long = g.Where(g.Equal(new_short, short), long, new_long)
        limited = [g.Where(g.Equal(n, short), new_short, new_long) for n in lengths]
        is_long = long * side > short * fit.longest
        return [g.Max(g.Where(is_long, a, b), 1) for a, b in zip(limited, found, strict=True)]
    return [n.clamp(1, fit.longest) for n in found]


def _places(g: Builder, axis: Axis) -> Expr:
    if not isinstance(axis.size, int):
        return g.range(axis.size) + axis.start
    # ONNX Runtime keeps arithmetic on sizes off a GPU, where each step costs a launch, as long as
    # it meets no constant of over 100 values.
    side = math.isqrt(axis.size) + 1
    steps = np.arange(side, dtype=np.int64)
    return ((axis.start + side * steps[:, None]) + steps).reshape(-1).slice(0, 0, axis.size)


def _centres(g: Builder, axis: Axis) -> Expr:
    """Those of the network's pixels, in steps of which the picture's pixels have 2 x `resized`."""
    return (_places(g, axis).clamp(0, axis.resized - 1) * 2 + 1) * axis.length


def _smoothing(g: Builder, axis: Axis, fit: Fit) -> Expr:
    """Weights of 16 bits make sums of bytes exact, so that every device rounds them alike."""
    apart = (g.range(axis.length) * 2 + 1) * axis.resized - _centres(g, axis).unsqueeze(1)
    distances = apart.to(FLOAT) / (g.Max(axis.length, axis.resized) * 2).to(FLOAT)
    weights = filter_matrix(g, distances, -0.5 if fit.interpolation == "bicubic" else None)
    one: Any = 2.0**16
    if fit.library == "transformers":  # torch's must fit in an int16
        largest = g.ReduceMax(weights, keepdims=0) + 2.0**-17
        one = g.Where(largest < 0.5, one, g.Where(largest < 1.0, 2.0**15, 2.0**14))
    return g.Floor(weights * one + 0.5) / one


def _neighbours(g: Builder, x: Expr, axis: Axis, index: int) -> tuple[Expr, Expr, Expr]:
    """The two nearest pixels along that axis, with channels last, and the second's share."""
    places, step = g.Max(_centres(g, axis) - axis.resized, 0), axis.resized * 2
    first, second = (
        g.Gather(x, g.Min(places // step + later, axis.length - 1), axis=index) for later in (0, 1)
    )
    share = (places % step).to(FLOAT) / step.to(FLOAT)
    return first, second, share.unsqueeze(*range(1, 4 - index))


def _as_torch_blends(g: Builder, x: Expr, rows: Axis, columns: Axis) -> Expr:
    for index, axis in enumerate((rows, columns), 1):
        first, second, share = _neighbours(g, x, axis, index)
        x = first + (second - first) * share
    return x


def _as_opencv_blends(g: Builder, x: Expr, rows: Axis, columns: Axis) -> Expr:
    """It has weights of 11 bits, and drops bits after each product."""
    first, second, share = _neighbours(g, x, columns, 2)
    x = g.Floor(first * 128.0 + (second - first) * (g.Round(share * 2048.0) / 16.0))
    first, second, share = _neighbours(g, x, rows, 1)
    share = g.Round(share * 2048.0) / 65536.0
    return g.Floor((g.Floor(first * (1 / 32 - share)) + g.Floor(second * share)) * 0.25 + 0.5)


def _bytes(g: Builder, x: Expr) -> Expr:
    return g.Floor(x + 0.5).clamp(0.0, 255.0)
