"""`_stages.py` in Triton, for Hopper. Each value has one writer, so results repeat to the bit.

One program on each multiprocessor takes tile after tile, and its next operands arrive during an
epilogue. A branch in that loop costs up to a quarter of the speed, so the epilogues have none.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...loss import _stages as loss
from . import _stages
from ._stages import Product


class Tile(NamedTuple):
    rows: int
    classes: int
    depth: int
    warps: int
    stages: int


# From `python -m benchmarks.head_tiles`.
TILES = {
    "narrow": Tile(128, 256, 64, 8, 4),  # up to 1024 features, where the epilogue weighs most
    "wide": Tile(128, 256, 64, 8, 3),
}

_PEAK, _EXP_SUM = tl.constexpr(loss.PEAK), tl.constexpr(loss.EXP_SUM)
_TARGET_LOGIT, _OWNERS = tl.constexpr(loss.TARGET_LOGIT), tl.constexpr(loss.OWNERS)
_LOGIT_SUM = tl.constexpr(loss.LOGIT_SUM)
_WINDOW = tl.constexpr(_stages.WINDOW)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_GROUP = tl.constexpr(16)  # blocks of rows that run side by side, and so stay in the L2 cache
_FEW_ROWS = 4  # for a program that takes whole rows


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
    (rows, width), classes = product.features.shape, len(product.factors)
    tiles = triton.cdiv(classes, _tile(product).classes)
    parts = statistics.new_empty((2 + smoothing, tiles, rows))
    weights = class_weight[start:] if smoothing and class_weight is not None else None
    arguments = parts, columns, start, weights, shift, smoothing
    _launch_product(_statistics_kernel, product, out, *arguments)
    _launch(
        _merge_kernel,
        triton.cdiv(rows, _FEW_ROWS),
        statistics.device,
        *(*product, statistics, parts, columns, start, rows, classes, width, tiles),
        *(smoothing, _FEW_ROWS, 512),
    )


def write_exponentials(
    product: Product, shift: Tensor, factor: Tensor, is_needed: Tensor | None, out: Tensor
) -> None:
    _launch_product(_exponentials_kernel, product, out, shift, factor, is_needed)


def _tile(product: Product) -> Tile:
    return TILES["narrow" if product.features.shape[1] <= 1024 else "wide"]


def _launch_product(kernel: Any, product: Product, out: Tensor | None, *arguments: Any) -> None:
    features, factors, bias = product
    tile, (rows, width), device = _tile(product), features.shape, features.device
    _launch(
        kernel,
        torch.cuda.get_device_properties(device).multi_processor_count if features.is_cuda else 3,
        device,
        _in_blocks(features, tile.rows, tile.depth),
        _in_blocks(factors, tile.classes, tile.depth),
        bias,
        None if out is None else _in_blocks(out[:rows], tile.rows, tile.classes // 2),
        *(rows, len(factors), width, *arguments, *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _in_blocks(matrix: Tensor, *block: int) -> TensorDescriptor:
    """Past its ends, a load gives zeros and a store does nothing."""
    aligned = matrix.clone() if matrix.data_ptr() % 16 else matrix
    return TensorDescriptor(aligned, matrix.shape, [matrix.shape[1], 1], list(block))


def _launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: int
) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, **options)


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)  # tl.exp spends three more instructions on denormals


@triton.jit
def _place(index, blocks, tiles):
    """The block of rows and the tile of classes that come in this turn."""
    group, within = index // (tiles * _GROUP) * _GROUP, index % (tiles * _GROUP)
    size = tl.minimum(blocks - group, _GROUP)
    return group + within % size, within // size


@triton.jit
def _logits(
    features, factors, bias, first_row, first, classes, width,
    ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    logits = tl.zeros((ROWS, CLASSES), tl.float32)
    for step in range(tl.cdiv(width, DEPTH)):
        left, right = features.load([first_row, step * DEPTH]), factors.load([first, step * DEPTH])
        logits = tl.dot(left, right.T, logits)
    if bias is not None:
        column = first + tl.arange(0, CLASSES)
        logits += tl.load(bias + column, column < classes, 0.0).to(tl.float32)[None, :]
    return logits


@triton.jit
def _store(out, first_row, first, values, ROWS: tl.constexpr, CLASSES: tl.constexpr):
    """In halves, which leaves shared memory for one more stage of operands."""
    halves = tl.reshape(values.to(out.dtype), (ROWS, 2, CLASSES // 2))
    left, right = tl.split(tl.permute(halves, (0, 2, 1)))
    out.store([first_row, first], left)
    out.store([first_row, first + CLASSES // 2], right)


@triton.jit(do_not_specialize=["rows", "classes", "start"])
def _statistics_kernel(
    features, factors, bias, out, rows, classes, width,
    parts, columns, start, class_weight, shift, SMOOTHING: tl.constexpr,
    ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    blocks, tiles = tl.cdiv(rows, ROWS), tl.cdiv(classes, CLASSES)
    plane = tiles.to(tl.int64) * rows
    # What is hoisted out of a loop around the product takes its registers.
    for index in tl.range(
        tl.program_id(0), blocks * tiles, tl.num_programs(0), flatten=True, disable_licm=True
    ):
        block, tile = _place(index, blocks, tiles)
        first_row, first = block * ROWS, tile * CLASSES
        logits = _logits(
            features, factors, bias, first_row, first, classes, width, ROWS, CLASSES, DEPTH
        )
        row, column = first_row + tl.arange(0, ROWS), tl.arange(0, CLASSES)
        is_row, is_class = row < rows, column < classes - first
        part = parts + tile.to(tl.int64) * rows + row
        label = tl.load(columns + row, is_row, -1) - start - first
        label = tl.where((label >= 0) & (label < CLASSES), label, -1).to(tl.int32)
        counts = (column != label[:, None]) & is_class
        if SMOOTHING:
            counted = tl.where(counts, logits, 0.0)
            if class_weight is not None:
                counted *= tl.load(class_weight + first + column, is_class, 0.0)
            tl.store(part + 2 * plane, tl.sum(counted, 1), is_row)
        logits = tl.where(counts, logits, -float("inf"))
        peak = tl.maximum(tl.max(logits, 1), _LOWEST)
        values = _exp(logits - peak[:, None])
        tl.store(part, peak, is_row)
        tl.store(part + plane, tl.sum(values, 1), is_row)
        if out is not None:
            factor = _exp(tl.minimum(peak - tl.load(shift + row, is_row, 0.0), _WINDOW))
            _store(out, first_row, first, values * factor[:, None], ROWS, CLASSES)


@triton.jit(do_not_specialize=["start", "classes", "tiles"])
def _merge_kernel(
    features, factors, bias, statistics, parts, columns, start, rows, classes, width, tiles,
    SMOOTHING: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also makes the label's logit, which the product's epilogue leaves out."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row, own, plane = row < rows, statistics + row * 6, tiles.to(tl.int64) * rows
    peak, total = tl.load(own + _PEAK, is_row, 0.0), tl.load(own + _EXP_SUM, is_row, 0.0)
    logit_sum = tl.load(own + _LOGIT_SUM, is_row, 0.0)
    for done in range(0, tiles, STEP):
        tile = done + tl.arange(0, STEP)[:, None]
        part, inside = parts + tile.to(tl.int64) * rows + row, (tile < tiles) & is_row
        peaks, sums = tl.load(part, inside, _LOWEST), tl.load(part + plane, inside, 0.0)
        higher = tl.maximum(peak, tl.max(peaks, 0))
        total = total * _exp(peak - higher) + tl.sum(sums * _exp(peaks - higher), 0)
        peak = higher
        if SMOOTHING:
            logit_sum += tl.sum(tl.load(part + 2 * plane, inside, 0.0), 0)
    tl.debug_barrier()  # every warp has read what one of them now overwrites
    tl.store(own + _PEAK, peak, is_row)
    tl.store(own + _EXP_SUM, total, is_row)
    tl.store(own + _LOGIT_SUM, logit_sum, is_row)

    label = tl.load(columns + row, is_row, -1) - start
    owns, logit = (label >= 0) & (label < classes), tl.zeros((ROWS,), tl.float32)
    for done in range(0, width, STEP):
        feature = done + tl.arange(0, STEP)[None, :]
        wanted = owns[:, None] & (feature < width)
        left = tl.load(features + row[:, None] * width + feature, wanted, 0.0)
        right = tl.load(factors + label[:, None] * width + feature, wanted, 0.0)
        logit += tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)
    if bias is not None:
        logit += tl.load(bias + label, owns, 0.0).to(tl.float32)
    tl.store(own + _TARGET_LOGIT, logit, owns)
    tl.store(own + _OWNERS, 1.0, owns)


@triton.jit(do_not_specialize=["rows", "classes"])
def _exponentials_kernel(
    features, factors, bias, out, rows, classes, width, shifts, row_factors, is_needed,
    ROWS: tl.constexpr, CLASSES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    blocks, tiles = tl.cdiv(rows, ROWS), tl.cdiv(classes, CLASSES)
    if is_needed is not None:  # noqa: SIM102, since the first is decided when it is compiled
        if tl.load(is_needed) == 0:
            return
    for index in tl.range(
        tl.program_id(0), blocks * tiles, tl.num_programs(0), flatten=True, disable_licm=True
    ):
        block, tile = _place(index, blocks, tiles)
        first_row, first = block * ROWS, tile * CLASSES
        logits = _logits(
            features, factors, bias, first_row, first, classes, width, ROWS, CLASSES, DEPTH
        )
        row = first_row + tl.arange(0, ROWS)
        factor = tl.load(row_factors + row, row < rows, 0.0)
        shift = tl.where(factor == 0, float("inf"), tl.load(shifts + row, row < rows, 0.0))
        values = _exp(logits - shift[:, None]) * factor[:, None]
        _store(out, first_row, first, values, ROWS, CLASSES)
