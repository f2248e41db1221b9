"""RoiAlign, DeformConv and an antialiased Resize, as gathers, GridSample and matrix products.

Each rule returns None for a form that it does not know, which TensorRT then names.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...graph._builder import FLOAT, INT64, Builder, Expr
from ...graph._nodes import attribute, op_type, optional_input, required_input
from .._filters import filter_matrix

Rule = Callable[[Builder, ir.Node], Expr | None]
_SAMPLES_NEAR_A_PIXEL = 5  # that lie over half a pixel apart


def rule_for(node: ir.Node) -> Rule | None:
    if op_type(node) == "Resize" and attribute(node, "antialias", 0):
        return _resize
    return {"RoiAlign": _roi_align, "DeformConv": _deform_conv}.get(op_type(node))


def _floats(g: Builder, node: ir.Node, index: int) -> Expr:
    """Positions need more bits than 16."""
    value = required_input(node, index)
    return g.of(value) if value.dtype == FLOAT else g.of(value).to(FLOAT)


def _roi_align(g: Builder, node: ir.Node) -> Expr | None:
    if attribute(node, "mode", "avg") != "avg":
        return None
    x, samples = _floats(g, node, 0), g.of(node.inputs[2]).to(INT64)
    is_aligned = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = _floats(g, node, 1) * attribute(node, "spatial_scale", 1.0) - 0.5 * is_aligned
    counts = [attribute(node, f"output_{side}", 1) for side in ("height", "width")]
    bins = []  # for rows and for columns: where each starts, as (boxes, count), and its length
    for first, count in zip((1, 0), counts, strict=True):
        start, end = (boxes.slice(1, index, index + 1) for index in (first, first + 2))
        length = (end - start if is_aligned else g.Max(end - start, 1.0)) / float(count)
        bins.append((start + length * np.arange(count, dtype=np.float32), length))
    height, width = x.size(2), x.size(3)

    if (ratio := attribute(node, "sampling_ratio", 0)) <= 0:
        rows, columns = (_averaging(g, *each) for each in ((*bins[0], height), (*bins[1], width)))
        in_sample = g.Equal(samples.unsqueeze(1), g.range(x.size(0))).to(FLOAT).unsqueeze(1, 3)
        rows = (rows.unsqueeze(2) * in_sample).reshape(-1, x.size(0) * height)
        y = rows @ x.permute(0, 2, 1, 3).reshape(x.size(0) * height, -1)
        y = y.reshape(-1, counts[0] * x.size(1), width) @ columns.permute(0, 2, 1)
        return y.reshape(-1, counts[0], x.size(1), counts[1]).permute(0, 2, 1, 3)

    pixels, total = x.permute(0, 2, 3, 1).reshape(-1, x.size(1)), None
    steps = (np.arange(ratio, dtype=np.float32) + 0.5) / ratio
    places = [
        (starts.unsqueeze(2) + size.unsqueeze(2) * steps).reshape(0, -1) for starts, size in bins
    ]
    across = _neighbours(g, places[1], width)
    for row, row_weight in _neighbours(g, places[0], height):
        row = ((samples.unsqueeze(1) * height + row) * width).unsqueeze(2)
        for column, weight in across:
            weight = (row_weight.unsqueeze(2) * weight.unsqueeze(1)).unsqueeze(3)
            part = g.Gather(pixels, row + column.unsqueeze(1)) * weight
            total = part if total is None else total + part
    assert total is not None
    y = g.ReduceMean(total.reshape(0, counts[0], ratio, counts[1], ratio, -1), [2, 4], keepdims=0)
    return y.permute(0, 3, 1, 2)


def _within(g: Builder, places: Expr, size: Expr) -> tuple[Expr, Expr]:
    """A sample up to one pixel outside moves to the edge. One further out counts as 0."""
    end = size.to(FLOAT)
    return places.clamp(0.0, end - 1.0), ((places >= -1.0) & (places <= end)).to(FLOAT)


def _neighbours(g: Builder, places: Expr, size: Expr) -> list[tuple[Expr, Expr]]:
    places, counts = _within(g, places, size)
    below = g.Floor(places)
    share, index = places - below, below.to(INT64)
    return [(index, (1.0 - share) * counts), (g.Min(index + 1, size - 1), share * counts)]


def _averaging(g: Builder, starts: Expr, length: Expr, size: Expr) -> Expr:
    """(boxes, bins, pixels): each pixel's weight, where a bin has as many samples as pixels."""
    samples = g.Ceil(length).unsqueeze(2, 3)
    step = length.unsqueeze(2, 3) / g.Max(samples, 1.0)
    starts, pixels = starts.unsqueeze(2, 3), g.range(size).to(FLOAT).unsqueeze(1)
    first = g.Relu(g.Ceil((pixels - 1.0 - starts) / g.Max(step, 1e-6) - 0.5))
    numbers = first + np.arange(_SAMPLES_NEAR_A_PIXEL, dtype=np.float32)
    places, counts = _within(g, starts + (numbers + 0.5) * step, size)
    weights = g.Relu(1.0 - g.Abs(places - pixels)) * counts * (numbers < samples).to(FLOAT)
    return g.ReduceSum(weights / g.Max(samples, 1.0), [3], keepdims=0)


def _deform_conv(g: Builder, node: ir.Node) -> Expr | None:
    weight = required_input(node, 1)
    if weight.shape is None or len(weight.shape) != 4 or not weight.shape.is_static():
        return None
    _, channels, *kernel = weight.shape.numpy()
    x, offsets = _floats(g, node, 0), _floats(g, node, 2)
    groups, taps = attribute(node, "offset_group", 1), math.prod(kernel)
    batch, new = x.size(0), (offsets.size(2), offsets.size(3))
    offsets, grid = offsets.reshape(batch * groups, taps, 2, *new), []
    for axis, tap in enumerate(np.divmod(np.arange(taps, dtype=np.float32), kernel[1])):
        first = (
            tap * attribute(node, "dilations", (1, 1))[axis] - attribute(node, "pads", (0, 0))[axis]
        )
        steps = (g.range(new[axis]) * attribute(node, "strides", (1, 1))[axis]).to(FLOAT)
        places = g.Gather(offsets, axis, axis=2) + first[:, None, None] + steps.unsqueeze(1 - axis)
        grid.append(((places * 2.0 + 1.0) / x.size(2 + axis).to(FLOAT) - 1.0).unsqueeze(4))
    y = g.GridSample(
        x.reshape(batch * groups, -1, x.size(2), x.size(3)),
        g.Concat(*grid[::-1], axis=4).reshape(0, -1, new[1], 2),
    )
    if optional_input(node, 4):
        y = y * _floats(g, node, 4).reshape(batch * groups, 1, -1, new[1])
    group = attribute(node, "group", 1)
    y = y.reshape(batch, channels * group * taps, *new).to(weight.dtype or FLOAT)
    return g.Conv(y, g.of(weight).reshape(0, -1, 1, 1), optional_input(node, 3), group=group)


def _resize(g: Builder, node: ir.Node) -> Expr | None:
    before, after = required_input(node).shape, node.outputs[0].shape
    mode = attribute(node, "mode", "nearest")
    transform = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if (
        before is None
        or mode == "nearest"
        or transform not in ("half_pixel", "pytorch_half_pixel", "align_corners")
        or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return None
    x, rank, sizes = _floats(g, node, 0), len(before), optional_input(node, 3)
    cubic = attribute(node, "cubic_coeff_a", -0.75) if mode == "cubic" else None
    for index, axis in enumerate(axis % rank for axis in attribute(node, "axes", range(rank))):
        if (
            sizes
            and after is not None
            and before[axis] == after[axis]
            and not after.is_unknown_dim(axis)
        ):
            continue
        old = x.size(axis)
        if sizes:
            new = g.Gather(sizes, index)
            stride = old.to(FLOAT) / new.to(FLOAT)
        else:
            given = ir.convenience.get_const_tensor(required_input(node, 2))
            if given is not None and given.numpy()[index] == 1:
                continue
            scale = g.Gather(node.inputs[2], index)
            new, stride = g.Floor(old.to(FLOAT) * scale).to(INT64), 1.0 / scale
        steps = g.range(new).to(FLOAT)
        centres = (steps + 0.5) * stride
        if transform == "align_corners":
            centres = steps * ((old - 1).to(FLOAT) / g.Max(new - 1, 1).to(FLOAT)) + 0.5
        elif transform == "pytorch_half_pixel":
            centres = g.Where(new > 1, centres, 0.5)
        pixels = g.range(old)
        if not attribute(node, "exclude_outside", 0):  # the edge repeats
            reach = 2 * (old // new + 2)
            pixels = g.Range(0 - reach, old + reach, 1)
            x = g.Gather(x, pixels.clamp(0, old - 1), axis=axis)
        distances = (pixels.to(FLOAT) + 0.5 - centres.unsqueeze(1)) / g.Max(stride, 1.0)
        matrix = filter_matrix(g, distances, cubic).permute(1, 0)
        order = list(range(rank))
        order[axis], order[-1] = order[-1], axis
        x = (x.permute(*order) @ matrix).permute(*order)
    return g.Identity(x)
