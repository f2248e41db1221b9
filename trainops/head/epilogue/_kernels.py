"""`_stages.py` in Triton, and the product that makes a margin head's weight gradient.

Each value has one writer, so results repeat to the bit. The tiles are untuned:
`python -m benchmarks.head_epilogue tune` times others.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...loss import _stages as loss
from . import _stages
from ._stages import Product


class Tile(NamedTuple):
    rows: int  # of the product's result
    columns: int
    depth: int
    warps: int
    stages: int
    span: int = 1  # tiles that a program makes in turn, over the same classes


TILES = {
    "narrow": Tile(128, 256, 64, 8, 3),  # up to 1024 features, where the epilogue weighs most
    "wide": Tile(128, 256, 64, 8, 3),
    "normalising": Tile(128, 256, 64, 8, 3),
    "unit gradient": Tile(128, 256, 64, 8, 3),
}
# A program that normalises classes also takes all their rows, so it takes many to fill a GPU. With
# many rows, the pass that this saves is small beside the products.
FOLD_FROM_CLASSES = 1 << 16
FOLD_TO_ROWS = 4096
_FOLD_TO_WIDTH = 4096  # whole rows of the weight must fit in registers
# Programs for each block of rows that may be stale. Few, since nearly always they just exit.
_REPAIR_LANES = 32

_PEAK, _EXP_SUM = tl.constexpr(loss.PEAK), tl.constexpr(loss.EXP_SUM)
_TARGET_LOGIT, _OWNERS = tl.constexpr(loss.TARGET_LOGIT), tl.constexpr(loss.OWNERS)
_LOGIT_SUM = tl.constexpr(loss.LOGIT_SUM)
_WINDOW = tl.constexpr(_stages.WINDOW)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_GROUP = tl.constexpr(16)  # spans of rows that run side by side, and so stay in the L2 cache


def folds(rows: int, classes: int, width: int) -> bool:
    return classes >= FOLD_FROM_CLASSES and rows <= FOLD_TO_ROWS and width <= _FOLD_TO_WIDTH


def add_statistics(
    product: Product,
    statistics: Tensor,
    columns: Tensor,
    start: int,
    class_weight: Tensor | None,
    smoothing: bool,
    shift: Tensor | None,
    out: Tensor | None,
) -> None:
    rows, tiles = len(statistics), triton.cdiv(len(product.factors), _tile(product).columns)
    parts = statistics.new_empty((2 + smoothing, tiles, rows))
    weights = class_weight[start:] if smoothing and class_weight is not None else None
    arguments = statistics, parts, columns, start, weights, shift, smoothing
    _launch_product(_statistics_kernel, product, out, False, *arguments)
    _launch(_merge_kernel, triton.cdiv(rows, 8), statistics, parts, rows, tiles, smoothing, 8, 256)


def write_exponentials(
    product: Product, shift: Tensor, factor: Tensor, only: Tensor | None, out: Tensor
) -> None:
    _launch_product(_exponentials_kernel, product, out, only is not None, shift, factor, only)


def unit_gradient(gradient: Tensor, features: Tensor, weight: Tensor, out: Tensor) -> None:
    """`unit_rows_backward` of gradient.T @ features, while that is still in the cache."""
    tile, (classes, width) = TILES["unit gradient"], weight.shape
    _launch(
        _unit_gradient_kernel,
        triton.cdiv(classes, tile.rows),
        *(gradient, features, weight, out, len(features), classes, width, gradient.stride(0)),
        *(width, *tile[:3], *_whole_rows(width, tile.rows, tile.warps)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _tile(product: Product) -> Tile:
    if product.source is not None:
        return TILES["normalising"]
    return TILES["narrow" if product.features.shape[1] <= 1024 else "wide"]


def _launch_product(
    kernel: Any, product: Product, out: Tensor | None, repairs: bool, *arguments: Any
) -> None:
    tile, (rows, width), classes = _tile(product), product.features.shape, len(product.factors)
    lanes, span = triton.cdiv(classes, tile.columns), tile.span * tile.rows
    if repairs:
        lanes, span = min(lanes, _REPAIR_LANES), tile.rows
    elif product.source is not None:
        span = rows
    _launch(
        kernel,
        lanes * triton.cdiv(rows, span),
        *(*product, out, rows, classes, width, 0 if out is None else out.stride(0), lanes, span),
        *(*arguments, width, *tile[:3], *_whole_rows(width, tile.columns, tile.warps)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _whole_rows(width: int, classes: int, warps: int) -> tuple[int, int]:
    """A block of the weight that gives each thread 32 values."""
    padded = triton.next_power_of_2(width)
    return min(max(warps * 32 * 32 // padded, 1), classes), padded


def _launch(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **options)


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)  # tl.exp spends three more instructions on denormals


@triton.jit
def _place(rows, lanes, span):
    """This program's first tile of classes, and its range of rows."""
    program = tl.program_id(0)
    group, within = program // (_GROUP * lanes) * _GROUP, program % (_GROUP * lanes)
    size = tl.minimum(tl.cdiv(rows, span) - group, _GROUP)
    begin = (group + within % size) * span
    return within // size, begin, tl.minimum(begin + span, rows)


@triton.jit
def _weight_block(first, classes, WIDTH: tl.constexpr, FEW: tl.constexpr, PADDED: tl.constexpr):
    row, column = first + tl.arange(0, FEW)[:, None], tl.arange(0, PADDED)[None, :]
    return row.to(tl.int64) * WIDTH + column, (row < classes) & (column < WIDTH)


@triton.jit
def _inverse_norms(weights):
    return 1 / tl.maximum(tl.sqrt(tl.sum(weights * weights, 1)), 1e-12)[:, None]


@triton.jit
def _normalise(
    source, factors, first, classes,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, FEW: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    for done in range(0, CLASSES, FEW):
        offsets, inside = _weight_block(first + done, classes, WIDTH, FEW, PADDED)
        weights = tl.load(source + offsets, inside, 0.0).to(tl.float32)
        tl.store(factors + offsets, weights * _inverse_norms(weights), inside)
    tl.debug_barrier()  # other threads of this program read them next


@triton.jit
def _logits(
    features, factors, bias, first_row, first, rows, classes, width,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Past their ends, the last row and the last class repeat: the loads then need no mask."""
    row = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1)
    column = tl.minimum(first + tl.arange(0, CLASSES), classes - 1)
    depth = tl.arange(0, DEPTH)
    left = features + row.to(tl.int64)[:, None] * WIDTH + depth[None, :]
    right = factors + column.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros((ROWS, CLASSES), tl.float32)
    for done in range(0, width, DEPTH):  # up to WIDTH it would be unrolled, and spill
        if WIDTH % DEPTH == 0:
            a, b = tl.load(left + done), tl.load(right + done)
        else:
            inside = done + depth < WIDTH
            a = tl.load(left + done, inside[None, :], 0.0)
            b = tl.load(right + done, inside[:, None], 0.0)
        logits = tl.dot(a, b, logits)
    if bias is not None:
        logits += tl.load(bias + column).to(tl.float32)[None, :]
    return logits


@triton.jit
def _store(out, stride, row, column, values, is_wanted):
    # Up to the padded width, whose alignment lets the stores be whole vectors.
    inside = is_wanted[:, None] & (column < stride)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * stride + column[None, :], values, inside)


@triton.jit(do_not_specialize=["rows", "classes", "lanes", "span", "start"])
def _statistics_kernel(
    features, factors, bias, source, out, rows, classes, width, stride, lanes, span,
    statistics, parts, columns, start, class_weight, shift, SMOOTHING: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
    FEW: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    tile, begin, end = _place(rows, lanes, span)
    first, plane = tile * CLASSES, lanes.to(tl.int64) * rows
    column, count = tl.arange(0, CLASSES), tl.minimum(classes - first, CLASSES)
    if source is not None:
        _normalise(source, factors, first, classes, WIDTH, CLASSES, FEW, PADDED)
    # What is hoisted out of a loop around the product takes its registers.
    for first_row in tl.range(begin, end, ROWS, disable_licm=True):
        logits = _logits(
            features, factors, bias, first_row, first, rows, classes, width,
            WIDTH, ROWS, CLASSES, DEPTH,
        )  # fmt: skip
        row = first_row + tl.arange(0, ROWS)
        is_row, part = row < rows, parts + tile.to(tl.int64) * rows + row
        label = tl.load(columns + row, is_row, -1) - start - first
        owns = (label >= 0) & (label < count)
        label = tl.where(owns, label, -1).to(tl.int32)
        if SMOOTHING:
            counted = tl.where((column != label[:, None]) & (column < count), logits, 0.0)
            if class_weight is not None:
                counted *= tl.load(class_weight + first + column, column < count, 0.0)
            tl.store(part + 2 * plane, tl.sum(counted, 1), is_row)
        if tl.max(label) >= 0:  # as few tiles do
            own, is_label = statistics + row.to(tl.int64) * 6, column == label[:, None]
            tl.store(own + _TARGET_LOGIT, tl.sum(tl.where(is_label, logits, 0.0), 1), owns)
            tl.store(own + _OWNERS, 1.0, owns)
            logits = tl.where(is_label, -float("inf"), logits)
        if count < CLASSES:
            logits = tl.where(column < count, logits, -float("inf"))
        peak = tl.maximum(tl.max(logits, 1), _LOWEST)
        values = _exp(logits - peak[:, None])
        tl.store(part, peak, is_row)
        tl.store(part + plane, tl.sum(values, 1), is_row)
        if out is not None:
            factor = _exp(tl.minimum(peak - tl.load(shift + row, is_row, 0.0), _WINDOW))
            _store(out, stride, row, first + column, values * factor[:, None], is_row)


@triton.jit(do_not_specialize=["tiles"])
def _merge_kernel(
    statistics, parts, rows, tiles, SMOOTHING: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, own, plane = row < rows, statistics + row.to(tl.int64) * 6, tiles.to(tl.int64) * rows
    peak, total = tl.load(own + _PEAK, is_row, 0.0), tl.load(own + _EXP_SUM, is_row, 0.0)
    logit_sum = tl.load(own + _LOGIT_SUM, is_row, 0.0)
    for done in range(0, tiles, TILES):
        tile = done + tl.arange(0, TILES)[:, None]
        part, inside = parts + tile.to(tl.int64) * rows + row, (tile < tiles) & is_row
        peaks, sums = tl.load(part, inside, _LOWEST), tl.load(part + plane, inside, 0.0)
        higher = tl.maximum(peak, tl.max(peaks, 0))
        total = total * _exp(peak - higher) + tl.sum(sums * _exp(peaks - higher), 0)
        peak = higher
        if SMOOTHING:
            logit_sum += tl.sum(tl.load(part + 2 * plane, inside, 0.0), 0)
    tl.store(own + _PEAK, peak, is_row)
    tl.store(own + _EXP_SUM, total, is_row)
    tl.store(own + _LOGIT_SUM, logit_sum, is_row)


@triton.jit(do_not_specialize=["rows", "classes", "lanes", "span"])
def _exponentials_kernel(
    features, factors, bias, source, out, rows, classes, width, stride, lanes, span,
    shifts, row_factors, only,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
    FEW: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    tile, begin, end = _place(rows, lanes, span)
    if only is not None:
        block = begin + tl.arange(0, ROWS)
        end = tl.where(tl.max(tl.load(only + block, block < rows, 0).to(tl.int32)) > 0, end, begin)
    if source is not None:
        _normalise(source, factors, tile * CLASSES, classes, WIDTH, CLASSES, FEW, PADDED)
    for first_row in tl.range(begin, end, ROWS, disable_licm=True):
        for first in range(tile * CLASSES, classes, lanes * CLASSES):
            logits = _logits(
                features, factors, bias, first_row, first, rows, classes, width,
                WIDTH, ROWS, CLASSES, DEPTH,
            )  # fmt: skip
            row = first_row + tl.arange(0, ROWS)
            is_wanted = row < rows
            if only is not None:
                is_wanted &= tl.load(only + row, is_wanted, 0) != 0
            factor = tl.load(row_factors + row, is_wanted, 0.0)
            shift = tl.where(factor == 0, float("inf"), tl.load(shifts + row, is_wanted, 0.0))
            values = _exp(logits - shift[:, None]) * factor[:, None]
            _store(out, stride, row, first + tl.arange(0, CLASSES), values, is_wanted)


@triton.jit(do_not_specialize=["rows", "classes"])
def _unit_gradient_kernel(
    gradient, features, weight, out, rows, classes, width, stride,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
    FEW: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * CLASSES
    column, depth = first + tl.arange(0, CLASSES), tl.arange(0, DEPTH)
    for first_feature in tl.range(0, width, FEATURES, disable_licm=True):
        feature = first_feature + tl.arange(0, FEATURES)
        left = gradient + depth.to(tl.int64)[None, :] * stride + column[:, None]
        right = features + depth[:, None] * WIDTH + feature[None, :]
        sums = tl.zeros((CLASSES, FEATURES), tl.float32)
        for done in range(0, rows, DEPTH):
            is_row = done + depth < rows
            a = tl.load(left, is_row[None, :] & (column < stride)[:, None], 0.0)
            b = tl.load(right, is_row[:, None] & (feature < WIDTH)[None, :], 0.0)
            sums = tl.dot(a, b, sums)
            left, right = left + stride.to(tl.int64) * DEPTH, right + DEPTH * WIDTH
        _store(out, WIDTH, column, feature, sums, column < classes)
    tl.debug_barrier()
    for done in range(0, CLASSES, FEW):
        offsets, inside = _weight_block(first + done, classes, WIDTH, FEW, PADDED)
        weights = tl.load(weight + offsets, inside, 0.0).to(tl.float32)
        raw = tl.load(out + offsets, inside, 0.0).to(tl.float32)
        inverse = _inverse_norms(weights)
        along = tl.sum(weights * raw, 1)[:, None] * inverse * inverse
        tl.store(out + offsets, (raw - weights * along) * inverse, inside)
