"""Adaptive pools and antialiased resizes, right at every size.

The stock translations fix the example's windows, ignore a scale factor, or use a Resize that
TensorRT refuses. Each axis is done in turn, by a matrix or by windows that the graph works out from
its size. Where the size is fixed, those become constants.
"""

from collections.abc import Callable, Sequence
from typing import Any, Optional

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.onnx_types import INT64, TensorType

op: Any = opset18
_FLOAT = ir.DataType.FLOAT


def translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    by_name: dict[str, Callable[..., Any]] = {
        "_adaptive_avg_pool2d": average_pool,
        "_adaptive_avg_pool3d": average_pool,
        "adaptive_max_pool2d": max_pool,
        "adaptive_max_pool3d": max_pool,
        "_upsample_bilinear2d_aa": bilinear,
        "_upsample_bicubic2d_aa": bicubic,
    }
    return {getattr(torch.ops.aten, name).default: form for name, form in by_name.items()}


def average_pool(self: TensorType, output_size: Sequence[INT64]) -> TensorType:
    x: Any = self
    if kernel := _even_windows(x, output_size):
        return op.AveragePool(x, kernel_shape=kernel, strides=kernel)
    for axis, count in enumerate(output_size, -len(output_size)):
        size = _size(self, axis)
        starts, ends = _windows(size, _number(count))
        places = _range(size)
        inside = op.And(op.GreaterOrEqual(places, starts), op.Less(places, ends))
        x = _mixed(x, op.Cast(inside, to=_FLOAT), axis)
    return x


def max_pool(self: TensorType, output_size: Sequence[INT64]) -> tuple[TensorType, INT64]:
    """A window that is shorter than the longest repeats its last value."""
    x: Any = self
    area = op.Shape(x, start=-len(output_size))
    places = op.Reshape(_range(op.ReduceProd(area, keepdims=0)), area)
    places = op.Expand(places, op.Shape(x))
    for axis in range(-1, -len(output_size) - 1, -1):  # of equal values, the first row's wins
        size, count = _size(self, axis), _number(output_size[axis])
        starts, ends = _windows(size, count)
        steps = _range(op.Add(op.Div(size, count), _number(2)))
        taken = op.Min(op.Add(starts, steps), op.Sub(ends, _number(1)))
        x, places, along = (
            op.Gather(x, taken, axis=axis),
            op.Gather(places, taken, axis=axis),
            [axis],
        )
        places = op.GatherElements(places, op.ArgMax(x, axis=axis), axis=axis)
        x, places = op.ReduceMax(x, along, keepdims=0), op.Squeeze(places, along)
    return x, places


def bilinear(
    self: TensorType,
    output_size: Sequence[INT64],
    align_corners: bool,
    scales_h: Optional[float] = None,  # noqa: UP045 (the exporter reads these types)
    scales_w: Optional[float] = None,  # noqa: UP045
) -> TensorType:
    return _resized(self, output_size, align_corners, (scales_h, scales_w), _triangle)


def bicubic(
    self: TensorType,
    output_size: Sequence[INT64],
    align_corners: bool,
    scales_h: Optional[float] = None,  # noqa: UP045
    scales_w: Optional[float] = None,  # noqa: UP045
) -> TensorType:
    return _resized(self, output_size, align_corners, (scales_h, scales_w), _cubic)


def _resized(
    source: Any,
    output_size: Sequence[Any],
    align_corners: bool,
    factors: Sequence[float | None],
    kernel: Callable[[Any], Any],
) -> Any:
    x, one = source, _number(1.0)
    for axis, count, factor in zip((-2, -1), output_size, factors, strict=True):
        size, count = _size(source, axis), _number(count)
        old, new = op.Cast(size, to=_FLOAT), op.Cast(count, to=_FLOAT)
        if align_corners:
            stride = op.Div(op.Sub(old, one), op.Max(op.Sub(new, one), one))
            stride = op.Where(op.Greater(new, one), stride, _number(0.0))
        else:
            stride = _number(1 / factor) if factor else op.Div(old, new)
        stride = op.Where(op.Equal(size, count), one, stride)  # torch skips such an axis
        pixels, centres = (
            op.Add(op.Cast(_range(n), to=_FLOAT), _number(0.5)) for n in (size, count)
        )
        distances = op.Abs(op.Sub(pixels, op.Unsqueeze(op.Mul(centres, stride), [1])))
        x = _mixed(x, kernel(op.Div(distances, op.Max(stride, one))), axis)
    return x


def _triangle(distance: Any) -> Any:
    return op.Relu(op.Sub(_number(1.0), distance))


def _cubic(distance: Any) -> Any:
    """Keys' kernel with a = -0.5, as in Pillow."""

    def polynomial(*coefficients: float) -> Any:
        total = _number(coefficients[0])
        for coefficient in coefficients[1:]:
            total = op.Add(op.Mul(total, distance), _number(coefficient))
        return total

    far = op.Where(op.Less(distance, _number(2.0)), polynomial(-0.5, 2.5, -4.0, 2.0), _number(0.0))
    return op.Where(op.Less(distance, _number(1.0)), polynomial(1.5, -2.5, 0.0, 1.0), far)


def _even_windows(x: Any, counts: Sequence[Any]) -> list[int]:
    """Their lengths, if they are fixed and tile the input."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    tiles = all(isinstance(n, int) and isinstance(k, int) and n % k == 0 for n, k in pairs)
    return [n // k for n, k in pairs] if tiles and len(x.shape) == len(counts) + 2 else []


def _windows(size: Any, count: Any) -> tuple[Any, Any]:
    """Columns of where each starts and ends: floor(i size / count), ceil((i + 1) size / count)."""
    borders = op.Mul(op.Unsqueeze(_range(count), [1]), size)
    ends = op.Add(borders, op.Sub(op.Add(size, count), _number(1)))
    return op.Div(borders, count), op.Div(ends, count)


def _mixed(x: Any, weights: Any, axis: int) -> Any:
    """Each new value along the axis is a mean, by one row of `weights`."""
    matrix = op.CastLike(op.Div(weights, op.ReduceSum(weights, [1])), x)
    if axis == -1:
        return op.MatMul(x, op.Transpose(matrix, perm=[1, 0]))
    if axis == -2:
        return op.MatMul(matrix, x)
    return op.Einsum(matrix, x, equation="ed,...dhw->...ehw")


def _size(x: Any, axis: int) -> Any:
    size = x.shape[axis]
    return _number(size) if isinstance(size, int) else op.Gather(op.Shape(x), _number(axis))


def _number(given: Any) -> Any:
    if isinstance(given, float):
        return op.Constant(value_float=given)
    return op.Constant(value_int=given) if isinstance(given, int) else op.Squeeze(given)


def _range(count: Any) -> Any:
    return op.Range(_number(0), count, _number(1))
