"""Forward and backward: two stages each, with one exchange between them.

A pass takes this process's parts of the batch: one, or one for each DataParallel replica.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _extension, _groups
from ...runtime import _torch_private as private
from ..stages import _arithmetic
from ..stages._activations import IDENTITY
from ..stages._settings import Settings, check_count
from . import _differentiable
from ._compiled import BACKWARD, FORWARD
from ._labels import UNNAMED, Label, check_tags, label_at
from ._nccl import exchange_handle


class ForwardPart(NamedTuple):
    x: Tensor
    residual: Tensor | None
    settings: Settings
    mask: Tensor | None = None


class BackwardPart(NamedTuple):
    dy: Tensor
    x: Tensor
    gate: Tensor | None
    moments: Tensor
    settings: Settings
    mask: Tensor | None = None


class Gradients(NamedTuple):
    dx: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    dresidual: Tensor | None  # only with a gate; without one it is dy


def spread(
    present: Sequence[Tensor], weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
) -> Gradients:
    """An op cannot return None, so it leaves out the gradients of what it was not given."""
    rest = list(present[1:])
    dweight, dbias, dresidual = [None if t is None else rest.pop(0) for t in (weight, bias, gate)]
    return Gradients(present[0], dweight, dbias, dresidual)


def stages_for(x: Tensor) -> Any:
    if x.is_cuda and _extension.available("batchnorm"):
        return torch.ops._trainops_batchnorm
    return _arithmetic


def forward(
    parts: Sequence[ForwardPart], group: ProcessGroup | None, label_key: Tensor | None = None
) -> list[tuple[Tensor, Tensor]]:
    """(y, global moments) for each part."""
    x, residual, settings, mask = parts[0]
    if group is None or group.size() == 1:
        check_count(sum(part.x.numel() for part in parts) // x.shape[1])
    if (handle := exchange_handle(group, x)) is not None and len(parts) == 1 and mask is None:
        y, moments = FORWARD(x, residual, None, None, *settings.flat(), None, handle, 0, label_key)
        return [(y, moments)]

    stages = stages_for(x)
    rows = torch.stack([stages.collect_moments(part.x, part.mask).to(x.device) for part in parts])
    rows = gather_moments(rows, group, label_at(label_key))
    return [
        stages.transform(x, mask, residual, rows.to(x.device), *settings.flat())
        for x, residual, settings, mask in parts
    ]


def gather_moments(rows: Tensor, group: ProcessGroup | None, label: Label = UNNAMED) -> Tensor:
    """This process's rows in, and one for each rank out."""
    if group is not None:
        own = _arithmetic.merge_moments(rows) if len(rows) > 1 else rows[0]
        own[0] += label.tag
        rows = _groups.all_gather(own, group)
        if label.tag:
            check_tags(rows[:, 0].frac(), label, group)
        rows[:, 0].floor_()
    if rows.is_cuda:
        private.assert_async(rows[:, 0].sum() != 1, "SyncBN needs more than 1 value per channel")
    else:
        check_count(rows[:, 0].sum().item())
    return rows


def backward(
    parts: Sequence[BackwardPart], group: ProcessGroup | None, batch_statistics: bool = True
) -> list[Gradients]:
    dy, x, gate, moments, settings, mask = parts[0]
    if torch.is_grad_enabled():
        return [Gradients(*found) for found in _differentiable.whole_gradients(parts, group)]
    if len(parts) == 1 and mask is None and (handle := exchange_handle(group, x)) is not None:
        options = None, None, *settings.flat(), None, handle, batch_statistics
        present = BACKWARD(dy, x, gate, moments, [], *options)
        return [spread(present, settings.weight, settings.bias, gate)]

    stages = stages_for(x)
    collected = [
        stages.collect_gradient_sums(dy, x, mask, gate, moments, *settings.flat())
        for dy, x, gate, moments, settings, mask in parts
    ]
    total = torch.stack([sums.to(x.device) for sums, *_ in collected]).sum(0)
    if not batch_statistics:
        total.zero_()
    elif group is not None:
        dist.all_reduce(total, group=group)
    gradients = []
    for (dy, x, _, moments, settings, mask), (_, dweight, dbias, _, dresidual) in zip(
        parts, collected, strict=True
    ):
        if dresidual is not None:  # it has been through the activation already
            dy, settings = dresidual, Settings(settings.weight, None, settings.eps, IDENTITY)
        dx = stages.input_gradient(dy, x, mask, moments, total.to(x.device), *settings.flat())
        gradients.append(Gradients(dx, dweight, dbias, dresidual))
    return gradients
