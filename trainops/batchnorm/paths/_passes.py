"""Forward and backward from single stages, with an exchange through torch.distributed between.

A pass takes this process's parts of the batch: one call, or one for each DataParallel replica.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime import _extension, _groups
from ...runtime import _torch_private as private
from ...runtime._exchanges import can_read, exchange
from ..stages import _arithmetic
from ..stages._activations import IDENTITY
from ..stages._checks import check_count
from ..stages._fold import Folded
from ._call import Call, Inputs
from ._exchange import group_of, mailbox_for
from ._labels import check_tags, label_of
from ._native import native_op


def stages_for(x: Tensor) -> Any:
    if x.is_cuda and _extension.available("batchnorm"):
        return torch.ops._trainops_batchnorm
    return _arithmetic


def forward(calls: Sequence[Call]) -> list[tuple[Tensor, ...]]:
    """(y, global moments) for each, what a folded layer keeps, and `applied`."""
    first, stages = calls[0], stages_for(calls[0].x)
    if first.group is None or group_of(first.group).size() == 1:
        check_count(sum(call.x.numel() for call in calls) // first.x.shape[1])
    if first.convolution is not None:
        with torch.autocast(first.x.device.type, enabled=False):
            folded = Folded(first.x, first.convolution)
            moments = _arithmetic.merge_moments(_gather(folded.collect_moments()[None], first))
            affine = first.weight, first.bias, first.eps
            y = folded.transform(first.residual, moments, *affine, first.activation)
            return [(y, moments, folded.kept, *_applied(first))]
    own = [stages.collect_moments(call.x, call.mask).to(first.x.device) for call in calls]
    rows = _gather(torch.stack(own), first)
    return [
        stages.transform(call.x, call.mask, call.residual, rows.to(call.x.device), *call.settings())
        + _applied(call)
        for call in calls
    ]


def _applied(call: Call) -> tuple[Tensor, ...]:
    return (_arithmetic.stack_affine(call.weight, call.bias),) if call.keeps_applied() else ()


def _gather(rows: Tensor, call: Call) -> Tensor:
    """This process's rows in, and out those that cover all ranks."""
    if call.group is not None:
        own = _arithmetic.merge_moments(rows) if len(rows) > 1 else rows[0]
        if (handle := mailbox_for(call)) is not None:
            return native_op("share")(own, handle, False)[None]
        group, label = group_of(call.group), label_of(call.key)
        own[0] += label.tag
        rows = _groups.all_gather(own, group)
        if label.tag:
            check_tags(rows[:, 0].frac(), label, group)
        rows[:, 0].floor_()
    if not can_read(rows):
        private.assert_async(rows[:, 0].sum() != 1, "SyncBN needs more than 1 value per channel")
    else:
        check_count(rows[:, 0].sum().item())
    return rows


def backward(
    dys: Sequence[Tensor], moments: Sequence[Tensor], calls: Sequence[Call], *kept: Tensor
) -> list[Inputs]:
    """Each call has its gate as its residual. Without one, the residual's gradient is dy."""
    first, stages = calls[0], stages_for(calls[0].x)
    if first.convolution is not None:
        with torch.autocast(first.x.device.type, enabled=False):
            return [_folded_backward(dys[0], moments[0], first, *kept)]
    parts = list(zip(dys, moments, calls, strict=True))
    collected = [
        stages.collect_gradient_sums(dy, c.x, c.mask, c.residual, own, c.applied, *c.settings())
        for dy, own, c in parts
    ]
    total = torch.stack([sums.to(first.x.device) for sums, *_ in collected]).sum(0)
    _add_up(total, first)
    gradients = []
    for (dy, own, call), (_, dweight, dbias, dslopes, g) in zip(parts, collected, strict=True):
        if g is not None:  # it has been through the activation already
            dy, call = g, call._replace(bias=None, activation=IDENTITY)
        sums = total.to(call.x.device)
        dx = stages.input_gradient(dy, call.x, call.mask, own, sums, call.applied, *call.settings())
        gradients.append(Inputs(dx, None, None, dweight, dbias, dslopes, g))
    return gradients


def _folded_backward(dy: Tensor, moments: Tensor, call: Call, kept: Tensor) -> Inputs:
    assert call.convolution is not None
    folded, (matrix, offset) = Folded(call.x, call.convolution, kept), call.convolution[:2]
    sums, dweight, dbias, g = folded.collect_gradient_sums(
        dy, call.residual, moments, call.applied, call.weight, call.bias, call.eps, call.activation
    )
    _add_up(sums, call)
    dx, dmatrix, doffset = folded.gradients(g, moments, sums, call.weight, call.eps)
    learned = dmatrix.to(matrix.dtype), None if offset is None else doffset.to(offset.dtype)
    return Inputs(dx, *learned, dweight, dbias, None, None if call.residual is None else g)


def _add_up(sums: Tensor, call: Call) -> None:
    if not call.batch_statistics:
        sums.zero_()
    elif call.group is not None and (handle := mailbox_for(call)) is not None:
        sums.copy_(native_op("share")(sums, handle, True))
    elif call.group is not None:
        exchange(dist.all_reduce, group_of(call.group), sums)
