"""The layer in plain torch, which autograd and tracers see through.

It serves torch.func, export, evaluation without the kernels, and double backward: a backward under
`create_graph` repeats its part of the forward here, and differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime._dtypes import wide
from ..stages import _arithmetic
from ..stages._activations import CURVES, IDENTITY, activate
from ..stages._checks import check_count
from ..stages._pool import max_pool
from ._call import Call, Inputs
from ._exchange import group_of


def run(call: Call) -> Tensor:
    moments = _moments([call], group_of(call.group))
    y = _output(call, moments)
    _arithmetic.update_running(moments.detach(), *call.running)
    return y


def exported(call: Call) -> Tensor:
    """A training call as torch's own batch norm, which quantisers can switch to evaluation."""
    if call.group is not None:
        raise NotImplementedError(
            "a SyncBN that trains across ranks cannot be exported: the program could not be "
            "switched to evaluation. Call model.eval() first or, for quantisation-aware training, "
            "trainops.revert_sync_batchnorm(model)."
        )
    mean, _, batches, momentum = call.running
    if call.mask is not None or (mean is not None and momentum is None):
        return run(call)
    if batches is not None:
        batches.add_(1)
    return standard_ops(call)


def standard_ops(call: Call) -> Tensor:
    x, vectors = call.x, [*call.running[:2], call.weight, call.bias]
    dtypes = {vector.dtype for vector in vectors if vector is not None}
    if dtypes != {x.dtype} and not call.batch_statistics:  # torch takes no other mixture
        vectors = [
            v if v is None or v.dtype == wide(x.dtype) else v.to(wide(x.dtype)) for v in vectors
        ]
    mean, var, weight, bias = vectors
    is_batch, momentum = call.batch_statistics or mean is None, call.running.momentum or 0.0
    z = F.batch_norm(x, mean, var, weight, bias, is_batch, momentum, call.eps)
    return activate(z if call.residual is None else z + call.residual, call.activation)


def rounded_once(call: Call) -> Tensor:
    """Like the kernels, and in the layout of x."""
    x = call.x
    y = standard_ops(call._replace(x=x.to(wide(x.dtype))))
    return y if y.dtype == x.dtype and y.stride() == x.stride() else torch.empty_like(x).copy_(y)


def _source(call: Call) -> Tensor:
    """What the layer normalises."""
    x = call.x
    if call.convolution is not None:
        return call.convolution.repeated(x)
    return activate(x, call.activation) if call.activation.comes_first else x


def _moments(calls: Sequence[Call], group: ProcessGroup | None) -> Tensor:
    """Of this process's calls, and those of the other ranks."""
    rows = [_arithmetic.collect_moments(_source(c), c.mask).to(calls[0].x.device) for c in calls]
    moments = _arithmetic.merge_moments(torch.stack(rows))
    if group is not None:
        around = 0, 0, group.rank(), group.size() - 1 - group.rank()
        moments = _arithmetic.merge_moments(_Sum.apply(F.pad(moments[None], around), group))
        check_count(moments[0].item())
    return moments


def _output(call: Call, moments: Tensor) -> Tensor:
    x, rows = _source(call), moments[None].to(call.x.device)
    if call.activation.comes_first:
        call = call._replace(activation=IDENTITY)
    if call.applied is not None:
        change = call.applied - _arithmetic.stack_affine(call.weight, call.bias)
        undone = _arithmetic.undo_writes(x, call.mask, rows[0], change, call.eps)
        call = call._replace(residual=undone if call.residual is None else call.residual + undone)
    y, _ = _arithmetic.transform(x, call.mask, call.residual, rows, *call.settings())
    return max_pool(y, call.pool)


class _Sum(torch.autograd.Function):
    """Over the ranks. Each rank's loss depends on the sum, so it is its own derivative."""

    @staticmethod
    def forward(values: Tensor, group: ProcessGroup) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


def gradients(dys: Sequence[Tensor], gated: Sequence[Call]) -> list[Inputs]:
    """Of whole calls, each with what `choose_gate` kept as its residual."""
    dys, calls = zip(*map(_through_gate, dys, gated), strict=True)

    def by_call(flat: Sequence[Any]) -> list[Inputs]:
        size = len(Inputs._fields)
        return [Inputs(*flat[start : start + size]) for start in range(0, len(flat), size)]

    def forward(*flat: Any) -> list[Tensor]:
        own = [call.with_inputs(each) for call, each in zip(calls, by_call(flat), strict=True)]
        moments = _moments(own, group_of(own[0].group))
        return [_output(call, moments) for call in own]

    found = by_call(_differentiate(forward, [t for call in calls for t in call.inputs()], dys))
    return [
        own._replace(residual=dy) if own.residual is None else own
        for own, dy in zip(found, dys, strict=True)
    ]


def _through_gate(dy: Tensor, call: Call) -> tuple[Tensor, Call]:
    """If the gate is y, takes dy through the activation and leaves that out of the call."""
    curve = CURVES[call.activation.curve]
    if call.residual is None or call.convolution is not None or not curve.gradient_from_output:
        return dy, call
    dy = curve.backward(dy, call.residual.detach(), call.activation)
    return dy, call._replace(residual=None, activation=IDENTITY)


def output_gradients(dy: Tensor, moments: Tensor, call: Call) -> list[Tensor | None]:
    """For the second of the C++ nodes: those of `Inputs`, and then that of the moments."""

    def forward(*inputs: Any) -> list[Tensor]:
        return [_output(call.with_inputs(Inputs(*inputs[:-1])), inputs[-1])]

    *found, dresidual, dmoments = _differentiate(forward, [*call.inputs(), moments], [dy])
    return [*found, dy if dresidual is None else dresidual, dmoments]


def statistics_gradients(
    dmoments: Tensor, call: Call, group: ProcessGroup | None
) -> list[Tensor | None]:
    """For the first: what the moments pass on to `Inputs`."""

    def forward(*inputs: Any) -> list[Tensor]:
        return [_moments([call.with_inputs(Inputs(*inputs))], group)]

    return _differentiate(forward, call.inputs(), [dmoments])


def _differentiate(
    function: Callable[..., list[Tensor]], inputs: Sequence[Any], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """Each input counts as independent of the others, so no node that is older runs."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(upstream[0].device.type, enabled=False):
        own = [None if t is None else t.view_as(t).requires_grad_() for t in inputs]
        given = [t for t in own if t is not None]
        found = iter(
            torch.autograd.grad(
                function(*own), given, upstream, create_graph=create_graph, materialize_grads=True
            )
        )
    return [None if t is None else next(found) for t in own]
