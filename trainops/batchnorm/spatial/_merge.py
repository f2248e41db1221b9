"""Tensors that meet in a `cat` along the channels or in a sum, each resized on its way.

A kernel rounds once, to `dtype`. That may be half precision where autocast resizes in fp32, if all
that read the result would cast it.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _operand
from ._operand import MODES, Operand, as_operand, dense, kernels, new_image, pitch_of, readable

_LINEAR = {4: "bilinear", 5: "trilinear"}
_MOST_READERS = 64  # of an input. Beyond that, the gradient is gathered one side at a time.


class Resize(NamedTuple):
    """The arguments of `F.interpolate`."""

    input: Any
    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def sides(self, x: Tensor) -> tuple[Any, ...]:
        """Not whole numbers if the places depend on more than the two sizes."""
        given = self.scale_factor if self.size is None else self.size
        each = given if isinstance(given, Sequence) else [given] * (x.dim() - 2)
        if self.size is not None:
            return tuple(each)
        sides = [side * factor for side, factor in zip(x.shape[2:], each, strict=True)]
        is_floored = self.recompute_scale_factor or self.align_corners
        return tuple(int(side) if is_floored or side == int(side) else side for side in sides)


Term = Tensor | Operand | Resize


class _Parts(NamedTuple):
    operands: list[Operand]
    modes: list[int]
    sides: tuple[int, ...]


def join(terms: Sequence[Term], dtype: torch.dtype | None, is_last: bool) -> Tensor:
    """`torch.cat(terms, 1)`. `is_last` says that the result may be channels-last."""
    parts, dtype = _parts(terms), dtype or _promoted(terms)
    if parts is not None:
        (first, *others), (mode, *_), sides = parts
        x, channels = first.values, sum(each.values.shape[1] for each in parts.operands)
        if _operand.is_worthwhile(len(x) * channels * math.prod(sides)):
            if is_last or (not others and pitch_of(x) and not x.is_contiguous()):
                values = [each.values for each in parts.operands]
                return _Merge.apply(parts, dtype, None, 1, *values)[0]
            if mode and not others and x.is_contiguous() and first.affine is None:
                return _ResizePlanes.apply(x, mode, sides, dtype)
    tensors = [_plain(term).to(dtype) for term in terms]
    return torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]


def add(
    terms: Sequence[Term], dtype: torch.dtype | Sequence[int], relu: bool, readers: int = 0
) -> Any:
    """Of terms of one shape, in a dtype or that of some of them. It may be channels-last.

    With `readers`, it gives the sum for each, as `fork` does.
    """
    if not isinstance(dtype, torch.dtype):
        dtype = _promoted([terms[index] for index in dtype])
    parts = _parts(terms)
    values = [each.values for each in parts.operands] if parts else []
    if parts and _operand.is_worthwhile(math.prod((*values[0].shape[:2], *parts.sides))):
        totals = _Merge.apply(parts, dtype, relu, readers or 1, *values)
    else:
        total = functools.reduce(operator.add, map(_plain, terms)).to(dtype)
        totals = (total.relu() if relu else total,) * (readers or 1)
    return totals if readers else totals[0]


def fork(x: Tensor, readers: int) -> tuple[Tensor, ...]:
    """x for each, so that their gradients arrive apart."""
    is_large = _operand.has_kernels(x) and _operand.is_worthwhile(x.numel() // 8)
    return (
        _Fork.apply(x, readers) if is_large and x.requires_grad and pitch_of(x) else (x,) * readers
    )


def _promoted(terms: Sequence[Term]) -> torch.dtype:
    def dtype_of(term: Term) -> torch.dtype:
        if not isinstance(term, Resize):
            return as_operand(term).values.dtype
        x = as_operand(term.input).values
        is_cast = torch.is_autocast_enabled(x.device.type)
        return _resized_dtype(x.dtype, x.device, x.dim(), term.mode) if is_cast else x.dtype

    return functools.reduce(torch.promote_types, map(dtype_of, terms))


@functools.cache
def _resized_dtype(dtype: torch.dtype, device: torch.device, rank: int, mode: str) -> torch.dtype:
    """Under autocast."""
    return F.interpolate(torch.zeros([1] * rank, dtype=dtype, device=device), 2, mode=mode).dtype


def _plain(term: Term) -> Tensor:
    if isinstance(term, Resize):
        return F.interpolate(_plain(term.input), *term[1:])
    return as_operand(term).stored()


def _parts(terms: Sequence[Term]) -> _Parts | None:
    """If the kernels can take them."""
    operands, modes = [], []
    for term in terms:
        operand = as_operand(term.input if isinstance(term, Resize) else term)
        x, mode = operand.values, "same"
        if not _operand.has_kernels(x):
            return None
        sides = term.sides(x) if isinstance(term, Resize) else tuple(x.shape[2:])
        if not all(type(side) is int for side in sides):
            return None
        if isinstance(term, Resize) and sides != x.shape[2:]:
            is_linear = term.mode in _LINEAR.values()
            mode = "aligned" if term.align_corners else "linear" if is_linear else term.mode
        operands.append(operand)
        modes.append(MODES.index(mode))
    return _Parts(operands, modes, sides)


class _Merge(torch.autograd.Function):
    """A `cat` if `relu` is None, and else a sum."""

    @staticmethod
    def forward(
        ctx: Any, parts: _Parts, dtype: torch.dtype, relu: Any, readers: int, *values: Tensor
    ) -> tuple[Tensor, ...]:
        write, widths = kernels("resize").write_sum, [x.shape[1] for x in values]
        channels = sum(widths) if relu is None else widths[0]
        y = new_image((len(values[0]), channels, *parts.sides), dtype, values[0].device)
        operands = [each._replace(values=readable(each.values)) for each in parts.operands]
        if relu is None:
            for out, operand, mode in zip(y.split(widths, 1), operands, parts.modes, strict=True):
                write(out, [operand], [mode], False)
        else:
            write(y, operands, parts.modes, relu)
        ctx.save_for_backward(*[y] if relu else ())
        ctx.set_materialize_grads(False)
        ctx.inputs = [(x.shape, x.dtype, mode) for x, mode in zip(values, parts.modes, strict=True)]
        ctx.widths = widths if relu is None else None
        return y, *(y.detach() for _ in range(readers - 1))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        if (dy := _total(dys, *ctx.saved_tensors)) is None:
            return (None,) * len(ctx.needs_input_grad)
        shares = dy.split(ctx.widths, 1) if ctx.widths else [dy] * len(ctx.inputs)
        each = zip(shares, ctx.inputs, ctx.needs_input_grad[4:], strict=True)
        found = [_gradient(g, *form) if is_needed else None for g, form, is_needed in each]
        return None, None, None, None, *found


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, readers: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for _ in range(readers))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, None]:
        return _total(dys), None


def _total(dys: Sequence[Tensor | None], rectified: Tensor | None = None) -> Tensor | None:
    """The sum of those that are given, taken back through the ReLU that made `rectified`."""
    given = [dy for dy in dys if dy is not None]
    if len(given) > 1 and not any(map(_operand.needs_torch, given)):
        total = new_image(given[0].shape, given[0].dtype, given[0].device)
        operands = [Operand(readable(dy)) for dy in given]
        gate = None if rectified is None else dense(rectified)
        kernels("resize").write_sum(total, operands, [0] * len(given), False, gate)
        return total
    if not given:
        return None
    total = functools.reduce(operator.add, given)
    return total if rectified is None else torch.ops.aten.threshold_backward(total, rectified, 0)


class _ResizePlanes(torch.autograd.Function):
    """Of a contiguous tensor: to the kernels, each plane is an image of one channel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mode: int, sides: Any, dtype: torch.dtype) -> Tensor:
        y = x.new_empty(*x.shape[:2], *sides, dtype=dtype)
        kernels("resize").write_sum(_as_images(y), [Operand(_as_images(x))], [mode], False)
        ctx.form, ctx.shape = (_as_images(x).shape, x.dtype, mode), x.shape
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        dx = None if dy is None else _gradient(_as_images(dy), *ctx.form).reshape(ctx.shape)
        return dx, None, None, None


def _as_images(x: Tensor) -> Tensor:
    return x.reshape(-1, 1, *x.shape[2:])


def _gradient(dy: Tensor, shape: torch.Size, dtype: torch.dtype, mode: int) -> Tensor:
    if not mode:
        return dy
    if _operand.needs_torch(dy):
        name, is_aligned = MODES[mode], MODES[mode] == "aligned" or None
        name = name if name.startswith("nearest") else _LINEAR[len(shape)]
        resize = functools.partial(
            F.interpolate, size=dy.shape[2:], mode=name, align_corners=is_aligned
        )
        x = torch.zeros(shape, device=dy.device)  # any will do, since a resize is linear
        return _operand.differentiate(resize, [x], dy.float())[0].to(dtype)
    resize_kernels, dx = kernels("resize"), new_image(shape, dtype, dy.device)
    pairs = list(zip(shape[2:], dy.shape[2:], strict=True))
    if math.prod(resize_kernels.count_readers(*pair, mode) for pair in pairs) <= _MOST_READERS:
        resize_kernels.gather(dx, readable(dy), mode)
        return dx
    if not pitch_of(dy) and dy.is_contiguous():  # as a loss gives it
        planes = torch.Size((shape[0] * shape[1], 1, *shape[2:]))
        return dx.copy_(_gradient(_as_images(dy), planes, dtype, mode).view(shape))
    # The outermost side comes first, while all that lies inside it still makes long rows.
    part, outer = dense(dy).movedim(1, -1), shape[0]
    for side, (inputs, outputs) in enumerate(pairs):
        rows, is_last = part.view(outer, outputs, -1), side == len(pairs) - 1
        like = (outer, inputs, rows.shape[2])
        part = dx.movedim(1, -1).view(like) if is_last else dx.new_empty(like, dtype=torch.float32)
        resize_kernels.gather(part.movedim(2, 1), rows.movedim(2, 1), mode)
        outer *= inputs
    return dx
