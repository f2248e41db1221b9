"""Cross-entropy over logits whose classes are split between ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..runtime import _groups
from ..runtime._dtypes import wide
from ..runtime._groups import position, stack_ranks
from . import _dtensor, _mixed, _stages
from ._soft import soft_cross_entropy

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def class_range(num_classes: int, rank: int, world_size: int) -> range:
    """The classes that `rank` holds. The remainder goes to the first ranks."""
    if num_classes < 1:
        raise ValueError(f"num_classes must be positive, not {num_classes}.")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size} ranks.")
    return range(*_bounds(num_classes, rank, world_size))


def _bounds(num_classes: int, rank: int, world_size: int) -> tuple[int, int]:
    each, remainder = num_classes // world_size, num_classes % world_size
    return rank * each + min(rank, remainder), (rank + 1) * each + min(rank + 1, remainder)


def sharded_cross_entropy(
    logits: Tensor,
    target: Tensor,
    num_classes: int | None = None,
    *,
    target_weight: Tensor | None = None,
    process_group: ProcessGroup | None = None,
    class_start: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """`F.cross_entropy` over the classes of all ranks. Every rank gets the same loss.

    Args:
        logits: (..., this rank's classes), or a DTensor that is sharded by class.
        target: (...) indices among all classes, the same on every rank. Or probabilities,
            (..., this rank's classes) or (..., num_classes).
        target_weight: with it, both are (..., k): k weighted labels a row.
        num_classes: the classes of all ranks together. A DTensor knows them.
        class_start: this rank's first class, if the split is not that of `class_range`. Shards may
            be uneven or empty.
        weight: (num_classes,), the same on every rank.
        z_loss: adds z_loss * logsumexp(row) ** 2 to each row's loss, times its label's weight.
        inplace_backward: writes the gradient over the logits, which are lost. If another op needs
            them in backward, autograd raises. It has no effect under `torch.compile`.

    The loss is float32, or float64 for float64 logits. Where every label is ignored, the mean
    and its gradient are 0.
    """
    if hasattr(logits, "device_mesh"):
        if process_group is not None or class_start is not None:
            raise ValueError(
                "a DTensor has its own split. Leave out process_group and class_start."
            )
        logits, num_classes, class_start, group = _dtensor.local_logits(logits, num_classes)
        target, target_weight, weight = map(_dtensor.whole, (target, target_weight, weight))
    elif num_classes is None:
        raise TypeError("num_classes is needed, unless the logits are a DTensor.")
    else:
        group = _groups.resolve(process_group)
    check_options(num_classes, label_smoothing, z_loss, reduction)
    check_floats("logits", logits)
    class_start = _shard_start(logits.shape[-1], num_classes, class_start, group)
    if weight is not None:
        weight = as_class_weight(weight, num_classes, logits)
    if target.is_floating_point() and target.dim() == logits.dim() and target_weight is None:
        place = group, class_start, num_classes
        return soft_cross_entropy(
            logits, target, weight, *place, label_smoothing, z_loss, reduction
        )
    options = class_start, num_classes, ignore_index, label_smoothing, z_loss, reduction
    has_extension = _stages.load_kernels(logits)
    if target_weight is not None:
        labels, weights = as_weighted_labels(target, target_weight, logits, "logits")
        mixed = labels.T.contiguous(), weights.T.to(wide(logits.dtype))
        inplace = inplace_backward and not torch.compiler.is_compiling()
        loss = _mixed.MixedLoss.apply(as_rows(logits), *mixed, weight, group, *options, inplace)
        return loss.view(logits.shape[:-1]) if reduction == "none" else loss
    tensors = as_rows(logits), as_labels(target, logits, "logits"), weight
    if torch.compiler.is_compiling():  # whose backward may not write to what forward saved
        loss = _ShardedLoss.apply(*tensors, group, *options, False)
    elif has_extension:
        group_name = None if group is None else group.group_name
        native = torch.ops._trainops_cross_entropy.sharded_loss.default
        loss = native(*tensors, group_name, *options, inplace_backward)
    else:
        loss = _ShardedLoss.apply(*tensors, group, *options, inplace_backward)
    return loss.view(target.shape) if reduction == "none" else loss


class _ShardedLoss(torch.autograd.Function):
    """Composes the stages. csrc/cross_entropy/node.cpp does the same in less host time."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        group: ProcessGroup | None,
        class_start: int,
        num_classes: int,
        ignore_index: int,
        label_smoothing: float,
        z_loss: float,
        reduction: str,
        inplace: bool,
    ) -> Tensor:
        statistics = _stages.row_statistics(
            logits, target, class_start, ignore_index, weight, label_smoothing > 0, None
        )
        shards = stack_ranks(statistics, group)
        loss, terms, divisor = _stages.row_losses(
            shards, target, num_classes, ignore_index, weight, label_smoothing, z_loss, reduction
        )
        # Only smoothing's gradient depends on the weights of the other classes.
        ctx.save_for_backward(logits, target, weight if label_smoothing else None, terms, divisor)
        ctx.class_start, ctx.inplace = class_start, inplace
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, weight, terms, divisor = ctx.saved_tensors
        gradient = _stages.room_for_gradient(logits, ctx.inplace)
        _stages.logit_gradient(
            gradient, logits, target, ctx.class_start, weight, terms, upstream, divisor
        )
        return gradient, *[None] * 10


class ShardedCrossEntropyLoss(nn.Module, _groups.HasGroup):
    """`sharded_cross_entropy` as a module."""

    weight: Tensor | None

    def __init__(
        self,
        num_classes: int,
        *,
        process_group: ProcessGroup | None = None,
        class_start: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        reduction: str = "mean",
        inplace_backward: bool = False,
    ) -> None:
        super().__init__()
        check_options(num_classes, label_smoothing, z_loss, reduction)
        self.num_classes = num_classes
        self.process_group = process_group
        self.class_start = class_start
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.reduction = reduction
        self.inplace_backward = inplace_backward

    def forward(
        self, logits: Tensor, target: Tensor, target_weight: Tensor | None = None
    ) -> Tensor:
        return sharded_cross_entropy(
            logits,
            target,
            self.num_classes,
            target_weight=target_weight,
            process_group=self.process_group,
            class_start=self.class_start,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            reduction=self.reduction,
            inplace_backward=self.inplace_backward,
        )


def check_options(num_classes: int, label_smoothing: float, z_loss: float, reduction: str) -> None:
    if num_classes < 1:
        raise ValueError(f"num_classes must be positive, not {num_classes}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
    if not z_loss >= 0:
        raise ValueError(f"z_loss must be 0 or more, not {z_loss}.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")


def check_floats(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be a float type of 16 bits or more, not {tensor.dtype}.")
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension.")


def as_labels(target: Tensor, inputs: Tensor, name: str) -> Tensor:
    """`target` as flat int64, with one label for each row of `inputs`."""
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"target must hold integer class indices, not {target.dtype}. "
            "Convert it with .long(). Only the sharded loss takes class probabilities."
        )
    if target.shape != inputs.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but {name} of shape {tuple(inputs.shape)} "
            f"need {tuple(inputs.shape[:-1])}: one label for each vector in the last dimension."
        )
    if target.device != inputs.device:
        raise ValueError(f"target is on {target.device}, but {name} are on {inputs.device}.")
    return (target if target.dim() == 1 else target.reshape(-1)).long().contiguous()


def as_weighted_labels(
    target: Tensor, target_weight: Tensor, inputs: Tensor, name: str
) -> tuple[Tensor, Tensor]:
    """Both as (rows, k)."""
    _mixed.check_weights(target_weight, target, inputs)
    k = target.shape[-1]
    each_label = inputs.unsqueeze(-2).expand(*target.shape, inputs.shape[-1])
    return as_labels(target, each_label, name).view(-1, k), target_weight.detach().reshape(-1, k)


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix of separate rows with adjacent columns: a view where one exists."""
    if tensor.dim() != 2:
        tensor = tensor.unsqueeze(0).flatten(0, -2)
    if tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]:
        return tensor
    return tensor.contiguous()


def _shard_start(
    width: int, num_classes: int, class_start: int | None, group: ProcessGroup | None
) -> int:
    rank, size = position(group)
    if class_start is None:
        class_start, stop = _bounds(num_classes, rank, size)
        if width != stop - class_start:
            raise ValueError(
                f"rank {rank} of {size} holds {stop - class_start} of the {num_classes} classes, "
                f"but the last dimension of its logits is {width}. Split the classes with "
                "class_range, or pass class_start for a split of your own."
            )
    elif class_start < 0 or class_start + width > num_classes:
        raise ValueError(
            f"{width} classes from class_start={class_start} do not fit in {num_classes} classes."
        )
    elif size == 1 and width != num_classes:
        raise ValueError(
            f"the only rank holds {width} of the {num_classes} classes. "
            "Pass the process_group whose ranks hold the others."
        )
    return class_start


def as_class_weight(weight: Tensor, num_classes: int, logits: Tensor) -> Tensor:
    if weight.shape != (num_classes,):
        raise ValueError(
            f"weight must cover all {num_classes} classes, but has shape {tuple(weight.shape)}."
        )
    if weight.device != logits.device:
        raise ValueError(f"weight is on {weight.device}, but logits are on {logits.device}.")
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("the loss has no gradient for weight. Pass weight.detach().")
    return weight.to(wide(logits.dtype)).contiguous()
