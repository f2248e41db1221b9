"""The three stages of the loss, as torch ops.

    row_statistics   reads one shard's logits once          -> (rows, 6)
    row_losses       merges the statistics of all shards    -> the loss and its gradient's terms
    logit_gradient   reads the logits again and writes their gradient

The definitions here are plain torch and run on any device. Once the extension is loaded, its
kernels take over for CUDA tensors.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime import _extension
from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from ..runtime._exchanges import can_read

# The columns of the statistics, in the order of `Statistics` in csrc/cross_entropy/kernels.h.
# The target's logit stays out of the sums, so that a margin can replace it afterwards.
PEAK, EXP_SUM, TARGET_LOGIT, OWNERS, LOGIT_SUM, CLASS_MASS = range(6)
# The columns of the terms, as in `Terms`. Away from the target, a logit's gradient is
# SOFTMAX_FACTOR * exp(logit - PEAK) - SMOOTHING * class weight.
SOFTMAX_FACTOR, SMOOTHING, TARGET_GRADIENT = range(1, 4)

# Plain torch widens this many logits at a time, so that no wide copy of them all exists.
_BLOCK_ELEMENTS = 1 << 21

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("_trainops_cross_entropy", "FRAGMENT")


def operator(*mutated: str) -> Callable[[_Function], _Function]:
    """Turns a function into a torch op. Unlike `custom_op`, this puts no Python before a kernel."""

    def define(function: _Function) -> _Function:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _library.impl(name, function, "CompositeExplicitAutograd")
        return getattr(torch.ops._trainops_cross_entropy, name).default

    return define


def load_kernels(tensor: Tensor) -> bool:
    """Loads the extension if `tensor` needs it. Returns whether it will serve `tensor`."""
    return tensor.is_cuda and _extension.available("cross_entropy")


def has_short_cuts(*tensors: Tensor) -> bool:
    """Whether the extension's own ops may stand in for plain torch on these."""
    if torch.compiler.is_compiling():
        return False
    are_plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_contiguous() for t in tensors)
    return are_plain and load_kernels(tensors[0])


def room_for_gradient(logits: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return logits.new_empty(logits.shape)
    # Whatever else saved the logits now fails, and does not read gradients for them.
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


@operator()
def row_statistics(
    logits: Tensor,  # (rows, classes of this shard), with adjacent columns
    target: Tensor,  # (rows,) int64, among all classes
    class_start: int,
    ignore_index: int | None,  # rows with this label need not be read
    class_weight: Tensor | None,  # for all classes
    smoothing: bool,  # whether LOGIT_SUM and CLASS_MASS are needed
    previous: Tensor | None,  # the statistics of other classes, to be merged in
) -> Tensor:
    dtype, width = wide(logits.dtype), logits.shape[1]
    statistics = logits.new_zeros((len(logits), 6), dtype=dtype)
    statistics[:, PEAK] = torch.finfo(dtype).min
    weights = _shard_weights(class_weight, class_start, logits)
    for rows, is_target in _blocks(logits, target, class_start):
        block, into = logits[rows].to(dtype), statistics[rows]
        others = block.masked_fill(is_target, -torch.inf)
        into[:, PEAK] = others.amax(1).clamp(min=torch.finfo(dtype).min)
        into[:, EXP_SUM] = others.sub_(into[:, PEAK, None]).exp_().sum(1)
        into[:, TARGET_LOGIT] = block.where(is_target, 0).sum(1)
        into[:, OWNERS] = (target[rows] >= class_start) & (target[rows] < class_start + width)
        if smoothing:
            into[:, LOGIT_SUM] = block.masked_fill(is_target, 0).mul_(weights).sum(1)
            into[:, CLASS_MASS] = weights.sum()
    return statistics if previous is None else _merge(torch.stack([previous, statistics]))


@operator()
def row_losses(
    statistics: Tensor,  # (shards, rows, 6)
    target: Tensor,
    num_classes: int,
    ignore_index: int,
    class_weight: Tensor | None,
    label_smoothing: float,
    z_loss: float,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the (rows, 4) terms of its gradient, and what the reduction divided by."""
    others_peak, others, logit, owners, logit_sum, mass = _merge(statistics).unbind(1)
    counted = target != ignore_index
    _check_labels(target, counted, owners, num_classes)
    weight = counted.to(logit.dtype)
    if class_weight is not None:
        weight = weight * class_weight[target.where(counted, 0)]

    peak = torch.maximum(others_peak, logit)
    others = others * (others_peak - peak).exp()
    own = (logit - peak).exp()
    total = others + own
    log_total = torch.where(logit == peak, others.log1p(), total.log())
    log_sum_exp = peak + log_total

    hard = (1 - label_smoothing) * weight
    losses = hard * (peak - logit + log_total)
    smoothing, soft = torch.zeros_like(peak), torch.zeros_like(peak)
    if label_smoothing:
        # With sampled classes the mass is their number, and less than num_classes.
        smoothing += label_smoothing / (mass if class_weight is None else num_classes)
        losses += smoothing * (mass * log_sum_exp - logit_sum - weight * logit)
        soft += smoothing * mass
    if z_loss:
        losses += z_loss * weight * log_sum_exp.square()
        soft += 2 * z_loss * weight * log_sum_exp
    at_target = (soft * own - hard * others) / total - smoothing * weight
    terms = torch.stack([peak, (hard + soft) / total, smoothing, at_target], 1)

    losses, terms = losses.where(counted, 0), terms.where(counted[:, None], 0)
    divisor = weight.sum() if reduction == "mean" else weight.new_ones(())
    divisor = divisor.where(divisor != 0, 1)
    return losses if reduction == "none" else losses.sum() / divisor, terms, divisor


@operator("gradient")
def logit_gradient(
    gradient: Tensor,  # may be the logits themselves
    logits: Tensor,
    target: Tensor,
    class_start: int,
    class_weight: Tensor | None,
    terms: Tensor,
    upstream: Tensor,  # the loss's gradient: () or (rows,)
    divisor: Tensor,
) -> None:
    weights = _shard_weights(class_weight, class_start, logits)
    factors = (upstream / divisor).expand(len(logits))
    for rows, is_target in _blocks(logits, target, class_start):
        peak, softmax_factor, smoothing, at_target = terms[rows, :, None].unbind(1)
        block = (logits[rows] - peak).exp_().mul_(softmax_factor)
        block.masked_fill_(softmax_factor == 0, 0).addcmul_(smoothing, weights, value=-1)
        gradient[rows] = at_target.where(is_target, block).mul_(factors[rows, None])


@operator("gradient")
def write_cells(
    gradient: Tensor,
    target: Tensor,  # (rows,) or (k, rows). Those that are not in `gradient` are left out.
    class_start: int,
    cells: Tensor,  # one for each label
) -> None:
    if width := gradient.shape[1]:
        columns, cells = torch.atleast_2d(target - class_start, cells)
        # In turn, since a column that is left out stands in the place of another.
        for column, cell in zip(columns[..., None], cells[..., None], strict=True):
            inside = column.clamp(0, width - 1)
            value = cell.to(gradient.dtype).where(inside == column, gradient.gather(1, inside))
            gradient.scatter_(1, inside, value)


@torch.library.register_fake("_trainops_cross_entropy::row_statistics")
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((logits.shape[0], 6), dtype=wide(logits.dtype))


@torch.library.register_fake("_trainops_cross_entropy::row_losses")
def _(statistics: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, reduction, empty = statistics.shape[1], arguments[-1], statistics.new_empty
    return empty((rows,) if reduction == "none" else ()), empty((rows, 4)), empty(())


@torch.library.register_fake("_trainops_cross_entropy::logit_gradient")
@torch.library.register_fake("_trainops_cross_entropy::write_cells")
def _(*_: Any) -> None:
    return None


def _blocks(logits: Tensor, target: Tensor, class_start: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with a mask of its target cells."""
    rows, width = logits.shape
    if width:
        classes = torch.arange(class_start, class_start + width, device=logits.device)
        step = max(1, _BLOCK_ELEMENTS // width)
        for first in range(0, rows, step):
            yield slice(first, first + step), target[first : first + step, None] == classes


def _shard_weights(class_weight: Tensor | None, class_start: int, logits: Tensor) -> Tensor:
    if class_weight is None:
        return logits.new_ones(logits.shape[1], dtype=wide(logits.dtype))
    return class_weight[class_start : class_start + logits.shape[1]]


def _merge(parts: Tensor) -> Tensor:
    merged = parts.sum(0)
    merged[:, PEAK] = parts[..., PEAK].amax(0)
    merged[:, EXP_SUM] = (parts[..., EXP_SUM] * (parts[..., PEAK] - merged[:, PEAK]).exp()).sum(0)
    return merged


def _check_labels(target: Tensor, counted: Tensor, owners: Tensor, num_classes: int) -> None:
    outside = counted & ((target < 0) | (target >= num_classes))
    unowned = counted & (owners != 1)
    is_outside = f"is outside [0, {num_classes}) and is not ignore_index"
    is_unowned = (
        "belongs to no shard or to several. Give every rank the same target, "
        "and let the shards cover each class once"
    )
    for wrong, error, cause in (outside, IndexError, is_outside), (unowned, ValueError, is_unowned):
        if target.device.type != "cpu" or not can_read(target):
            private.assert_async(~wrong.any(), f"trainops: a label {cause}.")
        elif wrong.any():
            raise error(f"label {int(target[wrong][0])} {cause}.")
