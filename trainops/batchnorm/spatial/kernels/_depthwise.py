"""Depthwise convolutions. A thread walks down a strip of columns, with its weights in registers.

A dilation of d makes d x d undilated convolutions, each over every d-th row and column. Under a
stride S, a cell is S x S inputs, and meets M x M outputs, where M = ceil(K / S).
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._operand import Operand
from ._tiles import PLAIN, activated, affine_of, curve_of, launch, load_affine


class Tile(NamedTuple):
    columns: int  # of outputs or cells in a strip
    lanes: int  # channels of a thread
    programs: int  # for each multiprocessor
    stages: int = 3  # rows on their way at once


# By (K, S). From `python -m benchmarks.depthwise_tiles`.
FORWARD = {
    (3, 1): Tile(4, 4, 3),
    (3, 2): Tile(2, 4, 3),
    (5, 1): Tile(4, 2, 3),
    (5, 2): Tile(4, 2, 3),
}
BACKWARD = {
    (3, 1): Tile(2, 4, 3),
    (3, 2): Tile(2, 2, 4),
    (5, 1): Tile(2, 2, 2),
    (5, 2): Tile(2, 2, 2),
}
_THREADS = 128
_SIZES = (
    *("groups", "height", "width", "out_h", "out_w", "pad_h", "pad_w", "step_h", "step_w"),
    *("strips", "across", "down", "length", "stride"),
)


@triton.jit
def _own_channels(channels, STRIPS: tl.constexpr, BLOCK: tl.constexpr):
    """Those of each strip, and the first tile of strips. Neighbours in memory run together."""
    blocks = tl.cdiv(channels, BLOCK)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.broadcast_to(channel, (STRIPS, BLOCK)), tl.program_id(0) // blocks


@triton.jit
def _strips_of(
    tile, across, down, length, step_h, step_w, COLUMNS: tl.constexpr, STRIPS: tl.constexpr
):
    """(strip, image, the phase of its rows, its first row, and the same two for its columns)."""
    strip = tile * STRIPS + tl.arange(0, STRIPS)[:, None]
    column, row = strip % across, strip // across % down
    first_h, first_w = row // step_h * length, column // step_w * COLUMNS
    return strip, strip // across // down, row % step_h, first_h, column % step_w, first_w


@triton.jit
def _load_weights(taps, channel, channels, K: tl.constexpr):
    weights = ()
    for tap in tl.static_range(K * K):
        weights += (
            tl.load(taps + tap * channels + channel, channel < channels, 0.0).to(tl.float32),
        )
    return weights


@triton.jit
def _load_input(at, is_real, terms, CURVE: tl.constexpr, SLOPE: tl.constexpr):
    value = activated(tl.load(at, is_real, 0.0), terms, CURVE, SLOPE)
    return value if CURVE == PLAIN else tl.where(is_real, value, 0.0)


@triton.jit(do_not_specialize=_SIZES)
def _forward_kernel(
    y, x, affine, taps, bias, moments, groups, height, width, out_h, out_w, pad_h, pad_w, step_h,
    step_w, strips, across, down, length, stride, K: tl.constexpr, S: tl.constexpr,
    COLUMNS: tl.constexpr, V: tl.constexpr, STRIPS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, CURVE: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    M: tl.constexpr = (K + S - 1) // S
    channels = groups * V
    channel, first_tile = _own_channels(channels, STRIPS, BLOCK)
    weights = _load_weights(taps, channel, channels, K)
    terms = load_affine(affine, channel, channels, CURVE)
    zero = tl.zeros((STRIPS, BLOCK), tl.float32)
    start = (
        zero if bias is None else tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)
    )
    # A thread sums deviations from its first value, so the size of the mean costs no accuracy.
    count, pivot, deviations, squares = tl.zeros((STRIPS, 1), tl.float32), zero, zero, zero
    for tile in range(first_tile, tl.cdiv(strips, STRIPS), stride):
        strip, image, phase_h, first_h, phase_w, first_w = _strips_of(
            tile, across, down, length, step_h, step_w, COLUMNS, STRIPS
        )
        is_own = (strip < strips) & (channel < channels)
        left, out_left = phase_w - pad_w + step_w * S * first_w, phase_w + step_w * first_w
        waiting = ()  # the outputs of the last M - 1 cells
        for _ in tl.static_range((M - 1) * COLUMNS):
            waiting += (zero,)
        for cell in tl.range(length + M - 1, num_stages=STAGES):
            values = ()
            for r in tl.static_range(S):
                h = phase_h - pad_h + step_h * (S * (first_h + cell) + r)
                line = x + ((image * height + h) * width + left) * channels + channel
                for c in tl.static_range((COLUMNS - 1) * S + K):
                    w = left + c * step_w
                    is_real = is_own & (h >= 0) & (h < height) & (w >= 0) & (w < width)
                    at = line + c * step_w * channels
                    values += (_load_input(at, is_real, terms, CURVE, SLOPE),)
            sums = ()
            for m in tl.static_range(M):
                for c in tl.static_range(COLUMNS):
                    total = start if m == 0 else waiting[(m - 1) * COLUMNS + c]
                    for tap in tl.static_range(m * S * K, min((m + 1) * S, K) * K):
                        value = values[tap // K % S * ((COLUMNS - 1) * S + K) + c * S + tap % K]
                        total = tl.fma(value, weights[tap], total)
                    sums += (total,)
            waiting = sums[: (M - 1) * COLUMNS]
            if cell >= M - 1:
                h = phase_h + step_h * (first_h + cell - (M - 1))
                line = y + ((image * out_h + h) * out_w + out_left) * channels + channel
                for c in tl.static_range(COLUMNS):
                    exists = (strip < strips) & (h < out_h) & (out_left + c * step_w < out_w)
                    rounded = sums[(M - 1) * COLUMNS + c].to(y.dtype.element_ty)
                    tl.store(line + c * step_w * channels, rounded, exists & is_own)
                    if moments is not None:
                        if c == 0:
                            pivot = tl.where(count == 0, rounded.to(tl.float32), pivot)
                        deviation = tl.where(exists, rounded.to(tl.float32) - pivot, 0.0)
                        count += exists.to(tl.float32)
                        deviations += deviation
                        squares = tl.fma(deviation, deviation, squares)
    if moments is not None:
        _store_moments(moments, first_tile, channels, count, pivot, deviations, squares, BLOCK)


@triton.jit
def _store_moments(
    moments, index, channels, count, pivot, deviations, squares, BLOCK: tl.constexpr
):
    offset = deviations / tl.maximum(count, 1.0)
    m2 = tl.maximum(squares - deviations * offset, 0.0, propagate_nan=tl.PropagateNan.ALL)
    means = tl.where(count > 0, pivot.to(tl.float64) + offset, 0.0)
    counts = tl.broadcast_to(count, means.shape).to(tl.float64)
    total = tl.sum(counts, 0)
    mean = tl.sum(counts * means, 0) / tl.maximum(total, 1.0)
    apart = means - mean[None, :]
    channel = tl.program_id(0) % tl.cdiv(channels, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    at = moments + index * (1 + 2 * channels) + channel
    tl.store(at, total, channel == 0)
    tl.store(at + 1, mean, channel < channels)
    tl.store(at + 1 + channels, tl.sum(m2 + counts * apart * apart, 0), channel < channels)


@triton.jit
def _load_gradients(dy, h, left, out_h, out_w, step_w, channels, is_own, COUNT: tl.constexpr):
    line, values = dy + (h * out_w + left) * channels, ()
    for c in tl.static_range(COUNT):
        w = left + c * step_w
        is_real = is_own & (h >= 0) & (h < out_h) & (w >= 0) & (w < out_w)
        values += (tl.load(line + c * step_w * channels, is_real, 0.0).to(tl.float32),)
    return values


@triton.jit(do_not_specialize=_SIZES)
def _backward_kernel(
    dx, x, affine, taps, dy, dtaps, groups, height, width, out_h, out_w, pad_h, pad_w, step_h,
    step_w, strips, across, down, length, stride, K: tl.constexpr, S: tl.constexpr,
    COLUMNS: tl.constexpr, V: tl.constexpr, STRIPS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, CURVE: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    """An input meets the same gradients for its own gradient and for the weights'."""
    M: tl.constexpr = (K + S - 1) // S
    SPAN: tl.constexpr = COLUMNS + M - 1
    channels = groups * V
    channel, first_tile = _own_channels(channels, STRIPS, BLOCK)
    weights = _load_weights(taps, channel, channels, K)
    terms = load_affine(affine, channel, channels, CURVE)
    zero, found = tl.zeros((STRIPS, BLOCK), tl.float32), ()
    for _ in tl.static_range(K * K):
        found += (zero,)
    for tile in range(first_tile, tl.cdiv(strips, STRIPS), stride):
        strip, image, phase_h, first_h, phase_w, first_w = _strips_of(
            tile, across, down, length, step_h, step_w, COLUMNS, STRIPS
        )
        is_own = (strip < strips) & (channel < channels)
        left = phase_w - pad_w % S + step_w * S * first_w
        out_top = phase_h + pad_h // S + step_h * first_h
        out_left = phase_w + pad_w // S + step_w * (first_w - (M - 1))
        own_dy, above = dy + image * out_h * out_w * channels + channel, ()
        for m in tl.static_range(1, M):
            above += _load_gradients(
                own_dy, out_top - m * step_h, out_left, out_h, out_w, step_w, channels, is_own, SPAN
            )
        for cell in tl.range(length, num_stages=STAGES):
            o = out_top + cell * step_h
            window = _load_gradients(
                own_dy, o, out_left, out_h, out_w, step_w, channels, is_own, SPAN
            )
            window += above
            above = ()
            for i in tl.static_range((M - 1) * SPAN):
                above += (
                    window[i] + 0.0,
                )  # Triton loads ahead only if no value is merely passed on
            places, masks, values = (), (), ()
            for i in tl.static_range(S * S * COLUMNS):
                h = phase_h - pad_h % S + step_h * (S * (first_h + cell) + i // (S * COLUMNS))
                w = left + i % (S * COLUMNS) * step_w
                line = ((image * height + h) * width + left) * channels + channel
                places += (line + i % (S * COLUMNS) * step_w * channels,)
                masks += (is_own & (h >= 0) & (h < height) & (w >= 0) & (w < width),)
                values += (_load_input(x + places[i], masks[i], terms, CURVE, SLOPE),)
            for i in tl.static_range(S * S * COLUMNS):
                total = zero
                for row in tl.static_range(i // (S * COLUMNS), K, S):
                    for column in tl.static_range(i % S, K, S):
                        g = window[row // S * SPAN + i // S % COLUMNS + M - 1 - column // S]
                        total = tl.fma(g, weights[row * K + column], total)
                        product = tl.fma(g, values[i], found[row * K + column])
                        found = (
                            found[: row * K + column] + (product,) + found[row * K + column + 1 :]
                        )
                tl.store(dx + places[i], total, masks[i])
    own = tl.program_id(0) % tl.cdiv(channels, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    for tap in tl.static_range(K * K):
        at = dtaps + (first_tile * K * K + tap) * channels + own
        tl.store(at, tl.sum(found[tap], 0), own < channels)


@triton.jit(do_not_specialize=["parts", "channels"])
def _sum_parts_kernel(dweight, dtaps, parts, channels, TAPS: tl.constexpr):
    column, row = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 128)[:, None]
    total, is_in = tl.zeros((128, 32), tl.float32), column < TAPS * channels
    for start in range(0, parts, 128):
        at = dtaps + (start + row) * TAPS * channels + column[None, :]
        total += tl.load(at, (start + row < parts) & is_in[None, :], 0.0)
    tl.store(dweight + column % channels * TAPS + column // channels, tl.sum(total, 0), is_in)


class _Plan(NamedTuple):
    programs: int
    parts: int  # programs that share a channel
    arguments: tuple[int, ...]
    registers: int


def forward(
    y: Tensor, operand: Operand, taps: Tensor, bias: Tensor | None, options: Any, with_moments: bool
) -> Tensor | None:
    """Gives rows of moments that cover y. `taps` are the weights as (K, K, channels)."""
    x, tile = operand.values, FORWARD[len(taps), options[0]]
    plan = _plan(x.shape, y.shape, y.shape[2:], len(taps), *options, tile, x.device)
    moments = None
    if with_moments:
        moments = y.new_empty(plan.parts, 1 + 2 * y.shape[1], dtype=torch.float64)
    pointers = y, x, affine_of(operand), taps, bias, moments
    launch(
        _forward_kernel,
        plan.programs,
        x,
        *pointers,
        *plan.arguments,
        *curve_of(operand),
        maxnreg=plan.registers,
    )
    return moments


def backward(
    dx: Tensor, dweight: Tensor, dy: Tensor, operand: Operand, taps: Tensor, options: Any
) -> None:
    (stride, padding, _), x = options, operand.values
    cells = tuple(-(-(n + p % stride) // stride) for n, p in zip(x.shape[2:], padding, strict=True))
    tile = BACKWARD[len(taps), stride]
    plan = _plan(x.shape, dy.shape, cells, len(taps), *options, tile, x.device)
    dtaps = x.new_empty(plan.parts, *taps.shape, dtype=torch.float32)
    pointers = dx, x, affine_of(operand), taps, dy, dtaps
    launch(
        _backward_kernel,
        plan.programs,
        x,
        *pointers,
        *plan.arguments,
        *curve_of(operand),
        maxnreg=plan.registers,
    )
    sizes = plan.parts, x.shape[1], len(taps) ** 2
    launch(_sum_parts_kernel, -(-taps.numel() // 32), x, dweight, dtaps, *sizes)


@functools.lru_cache(4096)
def _plan(
    inputs: torch.Size,
    outputs: torch.Size,
    cells: tuple[int, int],
    size: int,
    stride: int,
    padding: tuple[int, int],
    dilation: tuple[int, int],
    tile: Tile,
    device: torch.device,
) -> _Plan:
    (images, channels), lanes = inputs[:2], math.gcd(tile.lanes, inputs[1])
    block = 64 if -channels % 64 <= channels // 8 else 32
    together, blocks = _THREADS * lanes // block, -(-channels // block)
    rows, columns = (-(-n // step) for n, step in zip(cells, dilation, strict=True))
    across = dilation[1] * -(-columns // tile.columns)
    is_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    most_parts = max(1, tile.programs * processors // blocks)

    def count_tiles(length: int) -> int:
        return -(-images * dilation[0] * -(-rows // length) * across // together)

    def steps(length: int) -> int:
        """Of the busiest program. A strip begins with rows that give no result."""
        return -(-count_tiles(length) // most_parts) * (length + (size - 1) // stride + 1)

    length = min({-(-rows // pieces) for pieces in range(1, 33)}, key=lambda n: (steps(n), -n))
    down, parts = dilation[0] * -(-rows // length), min(count_tiles(length), most_parts)
    sizes = channels // lanes, *inputs[2:], *outputs[2:], *padding, *dilation
    strips = images * down * across, across, down, length, parts
    constants = size, stride, tile.columns, lanes, together, block, tile.stages
    return _Plan(
        parts * blocks, parts, (*sizes, *strips, *constants), min(255, 64 // tile.programs * 8)
    )
