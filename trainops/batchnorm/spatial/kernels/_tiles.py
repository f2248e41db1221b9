"""What the kernels share: a flat walk over pixels, and a deferred layer applied as they load."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...stages import _activations as curves
from .._operand import Operand, pitch_of

PLAIN, _AFFINE, _RELU, _RELU6, _LEAKY, _SILU, _HARDSWISH = map(tl.constexpr, range(7))
ROWS = 256  # groups of channels in a program


def curve_of(operand: Operand) -> tuple[int, float]:
    curve, slope, ceiling = operand.activation[:3]
    if operand.affine is None:
        return PLAIN.value, 1.0
    if curve != curves.LINEAR:
        return (_SILU if curve == curves.SILU_CURVE else _HARDSWISH).value, 1.0
    rectifier = _RELU if ceiling is None else _RELU6
    return {1: _AFFINE, 0: rectifier}.get(slope, _LEAKY).value, slope  # type: ignore[call-overload]


def affine_of(operand: Operand) -> Tensor:
    """A kernel needs a pointer also where it reads none."""
    return operand.values if operand.affine is None else operand.affine


def group_width(*tensors: Tensor) -> int:
    return math.gcd(8, *(n for x in tensors for n in (x.shape[1], pitch_of(x))))


def sides_of(x: Tensor) -> tuple[int, ...]:
    return (1, 1, *x.shape[2:])[-3:]


def launch(kernel: Any, programs: int, like: Tensor, *args: Any, **options: Any) -> None:
    with torch.cuda.device(like.get_device()):
        kernel[(programs,)](*args, **options)


@triton.jit
def walk(
    rows, groups, depth, height, width, SIDES: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr
):
    """(is inside, channel, pixel, image, d, h, w) of each of this program's rows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pixel = row // groups
    channel = (row - pixel * groups) * V + tl.arange(0, V)[None, :]
    image, h, w, d = pixel * 0, pixel * 0, pixel * 0, pixel * 0
    if SIDES > 0:
        image = pixel // width
        w = pixel - image * width
    if SIDES > 1:
        image, h = image // height, image % height
    if SIDES > 2:
        image, d = image // depth, image % depth
    return row < rows, channel, pixel, image, d, h, w


@triton.jit
def load_affine(affine, channel, channels, CURVE: tl.constexpr):
    if CURVE == PLAIN:
        terms = (0.0, 1.0, 0.0)
    else:
        at, is_in = affine + channel, channel < channels
        terms = (
            tl.load(at, is_in, 0.0),
            tl.load(at + channels, is_in, 0.0),
            tl.load(at + 2 * channels, is_in, 0.0),
        )
    return terms


@triton.jit
def activated(x, terms, CURVE: tl.constexpr, SLOPE: tl.constexpr):
    """In fp32, as csrc/batchnorm/forward.cu computes it. NaN gets through."""
    z = x.to(tl.float32)
    if CURVE != PLAIN:
        z = tl.fma(z - terms[0], terms[1], terms[2])
    if CURVE == _RELU or CURVE == _RELU6:
        z = tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if CURVE == _RELU6:
        z = tl.minimum(z, 6.0, propagate_nan=tl.PropagateNan.ALL)
    if CURVE == _LEAKY:
        z = tl.where(z < 0, z * SLOPE, z)
    if CURVE == _SILU:
        root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))  # a division takes twice as long
        z *= root * root
    if CURVE == _HARDSWISH:
        z *= tl.minimum(tl.maximum(z * (1 / 6) + 0.5, 0.0), 1.0)
    return z
