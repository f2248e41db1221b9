"""Max and average pools. A max pool keeps a byte for each winner's place in its window."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._operand import Operand, pitch_of
from ._tiles import (
    PLAIN,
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

_SIZES = "rows", "groups", "from_groups", "depth", "height", "width", "far_d", "far_h", "far_w"


@triton.jit(do_not_specialize=_SIZES)
def _pool_kernel(
    y, x, places, affine, rows, groups, from_groups, depth, height, width, far_d, far_h, far_w,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, IS_MAX: tl.constexpr,
    SIDES: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, CURVE: tl.constexpr,
    SLOPE: tl.constexpr,
):  # fmt: skip
    is_in, channel, pixel, image, d, h, w = walk(rows, groups, depth, height, width, SIDES, V, ROWS)
    terms = load_affine(affine, channel, groups * V, CURVE)
    top, left = h * STRIDE[1] - PADDING[1], w * STRIDE[2] - PADDING[2]
    front = d * STRIDE[0] - PADDING[0]
    first = (tl.maximum(-front, 0) * SIZE[1] + tl.maximum(-top, 0)) * SIZE[2] + tl.maximum(-left, 0)
    NOTHING: tl.constexpr = float("-inf") if IS_MAX else 0.0
    total, place = (
        tl.full(channel.shape, NOTHING, tl.float32),
        tl.broadcast_to(first, channel.shape),
    )
    for tap in tl.static_range(SIZE[0] * SIZE[1] * SIZE[2]):
        i, j = front + tap // (SIZE[1] * SIZE[2]), top + tap // SIZE[2] % SIZE[1]
        k = left + tap % SIZE[2]
        is_real = is_in & (i >= 0) & (i < far_d) & (j >= 0) & (j < far_h) & (k >= 0) & (k < far_w)
        start = (((image * far_d + i) * far_h + j) * far_w + k) * (from_groups * V)
        value = activated(tl.load(x + start + channel, is_real, NOTHING), terms, CURVE, SLOPE)
        if CURVE != PLAIN:  # rounded as the layer's output would be, which decides the ties
            value = tl.where(is_real, value.to(x.dtype.element_ty).to(tl.float32), NOTHING)
        if IS_MAX:  # as in torch, the first of equal values wins, and the last NaN
            wins = (value > total) | (value != value)
            total, place = tl.where(wins, value, total), tl.where(wins, tap, place)
        else:
            total += value
    at = pixel * (groups * V) + channel
    if IS_MAX:
        tl.store(places + at, place.to(tl.uint8), is_in)
    else:
        total *= 1 / (SIZE[0] * SIZE[1] * SIZE[2])
    tl.store(y + at, total, is_in)


@triton.jit
def _window(
    i, back: tl.constexpr, count, SIZE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr
):
    """The last window but `back` that may hold `i`, its place there, and whether it does."""
    window = (i + PADDING) // STRIDE - back
    tap = i + PADDING - window * STRIDE
    return window, tap, (window >= 0) & (window < count) & (tap < SIZE)


@triton.jit(do_not_specialize=_SIZES)
def _unpool_kernel(
    dx, dy, places, rows, groups, from_groups, depth, height, width, far_d, far_h, far_w,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, IS_MAX: tl.constexpr,
    SIDES: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    is_in, channel, pixel, image, d, h, w = walk(rows, groups, depth, height, width, SIDES, V, ROWS)
    total = tl.zeros(channel.shape, tl.float32)
    for a in tl.static_range((SIZE[0] + STRIDE[0] - 1) // STRIDE[0]):
        i, tap_d, in_d = _window(d, a, far_d, SIZE[0], STRIDE[0], PADDING[0])
        for b in tl.static_range((SIZE[1] + STRIDE[1] - 1) // STRIDE[1]):
            j, tap_h, in_h = _window(h, b, far_h, SIZE[1], STRIDE[1], PADDING[1])
            for c in tl.static_range((SIZE[2] + STRIDE[2] - 1) // STRIDE[2]):
                k, tap_w, in_w = _window(w, c, far_w, SIZE[2], STRIDE[2], PADDING[2])
                is_real = is_in & in_d & in_h & in_w
                window = ((image * far_d + i) * far_h + j) * far_w + k
                g = tl.load(dy + window * (from_groups * V) + channel, is_real, 0.0).to(tl.float32)
                if IS_MAX:
                    place = tl.load(places + window * (groups * V) + channel, is_real, 0)
                    g = tl.where(place == (tap_d * SIZE[1] + tap_h) * SIZE[2] + tap_w, g, 0.0)
                total += g
    if not IS_MAX:
        total *= 1 / (SIZE[0] * SIZE[1] * SIZE[2])
    tl.store(dx + pixel * (groups * V) + channel, total, is_in)


def pool(y: Tensor, operand: Operand, places: Tensor | None, window: Any) -> None:
    x = operand.values
    pointers = y, x, y if places is None else places, affine_of(operand)
    _launch(_pool_kernel, pointers, window, places is not None, *curve_of(operand))


def unpool(dx: Tensor, dy: Tensor, places: Tensor | None, window: Any) -> None:
    _launch(_unpool_kernel, (dx, dy, dy if places is None else places), window, places is not None)


def _launch(kernel: Any, pointers: Any, window: Any, is_max: bool, *curve: Any) -> None:
    out, source = pointers[:2]
    width = group_width(out, source)
    rows, sides = out.numel() // width, out.dim() - 2
    in_depth = [((fill, *each)[-3:]) for fill, each in zip((1, 1, 0), window, strict=True)]
    launch(
        *(kernel, -(-rows // ROWS), out, *pointers),
        *(rows, out.shape[1] // width, pitch_of(source) // width),
        *(*sides_of(out), *sides_of(source), *in_depth, is_max, sides, width, ROWS, *curve),
    )
