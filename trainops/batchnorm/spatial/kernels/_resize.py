"""A sum of resized tensors, and the gradient of a resize. The places are torch's, in fp32."""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .._operand import MODES, Operand, pitch_of
from ._tiles import (
    ROWS,
    activated,
    affine_of,
    curve_of,
    group_width,
    launch,
    load_affine,
    sides_of,
    walk,
)

_SAME, _NEAREST, _EXACT, _LINEAR, _ALIGNED = map(tl.constexpr, range(len(MODES)))
_SIZES = "rows", "groups", "depth", "height", "width"


@triton.jit
def _place(o, scale, MODE: tl.constexpr):
    """Where output `o` lies in the input."""
    if MODE == _NEAREST or MODE == _ALIGNED:
        place = o.to(tl.float32) * scale
    elif MODE == _EXACT:
        place = (o.to(tl.float32) + 0.5) * scale
    else:
        place = tl.maximum((o.to(tl.float32) + 0.5) * scale - 0.5, 0.0)
    return place


@triton.jit
def _sources(o, size, scale, MODE: tl.constexpr):
    """The two inputs of output `o`, and their weights."""
    place, last = _place(o, scale, MODE), size - 1
    low = tl.minimum(place.to(tl.int32), last)
    share = place - low.to(tl.float32)
    return (low, tl.minimum(low + 1, last)), (1 - share, share)


@triton.jit
def _resized(
    source, terms, geometry, at, V: tl.constexpr, MODE: tl.constexpr, CURVE: tl.constexpr,
    SLOPE: tl.constexpr, SIDES: tl.constexpr,
):  # fmt: skip
    is_in, channel, pixel, image, d, h, w = at
    pitch = tl.cast(geometry[6], tl.int32) * V
    if MODE == _SAME:
        total = activated(tl.load(source + pixel * pitch + channel, is_in), terms, CURVE, SLOPE)
    else:
        depth, height = tl.cast(geometry[0], tl.int32), tl.cast(geometry[1], tl.int32)
        width = tl.cast(geometry[2], tl.int32)
        ds, of_d = _sources(d, depth, geometry[3], MODE)
        hs, of_h = _sources(h, height, geometry[4], MODE)
        ws, of_w = _sources(w, width, geometry[5], MODE)
        TAPS: tl.constexpr = 2 if MODE >= _LINEAR else 1
        total = tl.zeros(channel.shape, tl.float32)
        for i in tl.static_range(TAPS if SIDES > 2 else 1):
            plane = image * depth + ds[i] if SIDES > 2 else image
            for j in tl.static_range(TAPS):
                for k in tl.static_range(TAPS):
                    start = ((plane * height + hs[j]) * width + ws[k]) * pitch
                    value = activated(tl.load(source + start + channel, is_in), terms, CURVE, SLOPE)
                    if TAPS == 1:
                        total = value
                    else:
                        weight = of_h[j] * of_w[k]
                        total += value * (weight * of_d[i] if SIDES > 2 else weight)
    return total


# Triton would compile again for sizes that are 1 or a multiple of 16. So a tuple's are floats.
@triton.jit(do_not_specialize=[*_SIZES, "to_groups"])
def _sum_kernel(
    out, gate, sources, affines, geometries, rows, groups, to_groups, depth, height, width,
    MODES: tl.constexpr, CURVES: tl.constexpr, SLOPES: tl.constexpr, RELU: tl.constexpr,
    SIDES: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    at = walk(rows, groups, depth, height, width, SIDES, V, ROWS)
    for i in tl.static_range(len(sources)):
        terms = load_affine(affines[i], at[1], groups * V, CURVES[i])
        value = _resized(
            sources[i], terms, geometries[i], at, V, MODES[i], CURVES[i], SLOPES[i],
            SIDES,
        )  # fmt: skip
        if i == 0:
            total = value
        else:
            total += value
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if gate is not None:
        total = tl.where(tl.load(gate + at[2] * (groups * V) + at[1], at[0]) <= 0, 0.0, total)
    tl.store(out + at[2] * (to_groups * V) + at[1], total, at[0])


def write_sum(
    out: Tensor,
    operands: Sequence[Operand],
    modes: Sequence[int],
    relu: bool,
    gate: Tensor | None = None,
) -> None:
    """Each tensor but `gate` may be a slice of channels. Where that is 0, so is the sum."""
    sources, sides = tuple(operand.values for operand in operands), sides_of(out)
    width = group_width(out, *sources)
    geometries = tuple(
        (
            *map(float, sides_of(x)),
            *map(_scale, sides_of(x), sides, [mode] * 3),
            pitch_of(x) / width,
        )
        for x, mode in zip(sources, modes, strict=True)
    )
    rows, widths = out.numel() // width, (out.shape[1], pitch_of(out))
    launch(
        *(_sum_kernel, -(-rows // ROWS), out),
        *(out, gate, sources, tuple(map(affine_of, operands)), geometries),
        *(rows, *(n // width for n in widths), *sides, tuple(modes)),
        *zip(*map(curve_of, operands), strict=True),
        *(relu, out.dim() - 2 if any(modes) else 0, width, ROWS),
    )


@triton.jit
def _first_reader(i, scale, inverse, MODE: tl.constexpr):
    """The first output that reads input `i`: an estimate, and then steps by forward's formula."""
    edge = i.to(tl.float32) - (1.0 if MODE >= _LINEAR else 0.0)
    o = tl.maximum((edge * inverse).to(tl.int32) - 2, 0)
    if MODE == _LINEAR:
        o = tl.maximum(((edge + 0.5) * inverse).to(tl.int32) - 2, 0)
    for _ in tl.static_range(4):
        place = _place(o, scale, MODE)
        o += (place <= edge if MODE >= _LINEAR else place < edge).to(tl.int32)
    return o


@triton.jit
def _weight(o, i, size, outputs, scale, MODE: tl.constexpr):
    """Of input `i` in output `o`."""
    places, shares = _sources(o, size, scale, MODE)
    if MODE >= _LINEAR:
        weight = tl.where(places[0] == i, shares[0], 0.0) + tl.where(places[1] == i, shares[1], 0.0)
    else:
        weight = (places[0] == i).to(tl.float32)
    return tl.where(o < outputs, weight, 0.0)


@triton.jit(do_not_specialize=[*_SIZES, "from_groups", "out_d", "out_h", "out_w", "ds", "hs", "ws"])
def _gather_kernel(
    dx, dy, scales, inverses, rows, groups, from_groups, depth, height, width, out_d, out_h, out_w,
    ds, hs, ws, MODE: tl.constexpr, BATCH: tl.constexpr, SIDES: tl.constexpr, V: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    is_in, channel, pixel, image, d, h, w = walk(rows, groups, depth, height, width, SIDES, V, ROWS)
    first_d = _first_reader(d, scales[0], inverses[0], MODE) if SIDES > 2 else d
    first_h = _first_reader(h, scales[1], inverses[1], MODE) if SIDES > 1 else h
    first_w = _first_reader(w, scales[2], inverses[2], MODE)
    total = tl.zeros(channel.shape, tl.float32)
    for start in range(0, ws, BATCH):
        of_w = ()
        for k in tl.static_range(BATCH):
            of_w += (_weight(first_w + start + k, w, width, out_w, scales[2], MODE),)
        for i in range(ds):
            of_d = _weight(first_d + i, d, depth, out_d, scales[0], MODE) if SIDES > 2 else 1.0
            for j in range(hs):
                of_h = _weight(first_h + j, h, height, out_h, scales[1], MODE) if SIDES > 1 else 1.0
                line = ((image * out_d + first_d + i) * out_h + first_h + j) * out_w + first_w
                for k in tl.static_range(BATCH):
                    weight = of_d * of_h * of_w[k]
                    at = dy + (line + start + k) * (from_groups * V) + channel
                    total += weight * tl.load(at, is_in & (weight != 0), 0.0).to(tl.float32)
    tl.store(dx + pixel * (groups * V) + channel, total, is_in)


def gather(dx: Tensor, dy: Tensor, mode: int) -> None:
    """Each input sums the gradients of the outputs that read it."""
    width, pairs = group_width(dx, dy), list(zip(sides_of(dx), sides_of(dy), strict=True))
    scales = tuple(_scale(*pair, mode) for pair in pairs)
    inverses = tuple(1 / scale if scale else 0.0 for scale in scales)
    readers, rows = [count_readers(*pair, mode) for pair in pairs], dx.numel() // width
    launch(
        *(_gather_kernel, -(-rows // ROWS), dx),
        *(dx, dy, scales, inverses, rows, dx.shape[1] // width, pitch_of(dy) // width),
        *(*sides_of(dx), *sides_of(dy), *readers),
        *(mode, readers[2] if readers[2] <= 5 else 8, dx.dim() - 2, width, ROWS),
    )


def _scale(inputs: int, outputs: int, mode: int) -> float:
    if mode == _ALIGNED.value:
        return (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    return inputs / outputs


def count_readers(inputs: int, outputs: int, mode: int) -> int:
    """The most outputs that read one input. Rounding may add one, unless the scale is exact."""
    if inputs == 1 or outputs == 1:
        return outputs
    scale, reach = _scale(inputs, outputs, mode), 2 if mode >= _LINEAR.value else 1
    is_exact = math.frexp(scale)[0] == 0.5
    return min(outputs, math.ceil(reach / scale) + (not is_exact))
