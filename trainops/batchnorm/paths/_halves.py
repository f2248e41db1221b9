"""A call in two halves, composed in Python. csrc/batchnorm/nodes.h has the same two nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime import _torch_private as private
from ..stages._activations import IDENTITY, Activation, choose_gate, for_channels
from ..stages._arithmetic import merge_moments, update_running
from ..stages._fold import Convolution, Folded
from ..stages._pool import Pool, max_pool
from . import _differentiable, _passes
from ._call import Begun, Call
from ._labels import UNNAMED, label_of


class _Share(NamedTuple):
    """What one output leaves for the exchange."""

    task: int
    sums: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    gradient: Tensor
    activation: Activation  # that `gradient` has yet to go through


class _Between:
    """What the two nodes have in common."""

    moments: Tensor

    def __init__(self, call: Call) -> None:
        self.group, self.eps, self.mask = call.group, call.eps, call.mask
        self.label = UNNAMED if call.group is None else label_of(call.layer)
        self.shares: list[_Share] = []
        # From the first backward under `create_graph` on, a share is a task and its gradients.
        self.plain_shares: list[tuple[int, list[Any]]] | None = None


class ComposedBegun(Begun):
    def __init__(self, call: Call) -> None:
        self.call, self._between = call, _Between(call)
        self._tensors = call.x, call.weight, call.bias, *(call.convolution or (None, None))
        self.moments = _Statistics.apply(self._between, *self._tensors)
        update_running(self._between.moments, *call.running)

    def finish(self, residual: Any, activation: Activation, pool: Pool | None) -> Tensor:
        activation = for_channels(activation, self.call.layer.num_features)
        fixed = self._between, activation, self._tensors
        return max_pool(_Output.apply(fixed, self.moments, residual, activation.slopes), pool)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, between: _Between, *tensors: Any) -> Tensor:
        x, _, _, matrix, offset = tensors
        with _without_autocast(x):
            if matrix is None:
                row = _passes.stages_for(x).collect_moments(x, between.mask)
            else:
                row = Folded(x, Convolution(matrix, offset)).collect_moments()
        rows = _passes.gather_moments(row[None], between.group, between.label)
        between.moments = merge_moments(rows)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.between = between
        return between.moments.clone()

    @staticmethod
    def backward(ctx: Any, dmoments: Any) -> tuple[Tensor | None, ...]:
        between, tensors = ctx.between, ctx.saved_tensors
        if between.plain_shares is not None:
            found = [share for task, share in between.plain_shares if task == private.backward_id()]
            between.plain_shares, options = [], (between.mask, IDENTITY, between.group)
            dmoments = torch.zeros_like(between.moments) if dmoments is None else dmoments
            found.append(_differentiable.statistics_gradients(dmoments, tensors, *options))
            return None, *(
                None if each[0] is None else _total(each) for each in zip(*found, strict=True)
            )
        x, weight, bias, matrix, offset = tensors
        shares = [share for share in between.shares if share.task == private.backward_id()]
        between.shares, moments, eps = [], between.moments, between.eps
        sums = _total([share.sums for share in shares])
        sums[0] = shares[0].sums[0]  # the count
        if between.group is not None:
            dist.all_reduce(sums, group=between.group)
        dweight = None if weight is None else _total([share.dweight for share in shares])
        dbias = None if bias is None else _total([share.dbias for share in shares])
        if matrix is not None:
            g = _total([share.gradient for share in shares])
            with _without_autocast(x):
                folded = Folded(x, Convolution(matrix, offset))
                dx, dmatrix, doffset = folded.gradients(g, moments, sums, weight, eps)
            return None, dx, dweight, dbias, dmatrix, None if offset is None else doffset
        parts = [
            _passes.stages_for(x).input_gradient(
                # The first carries the terms of the statistics.
                share.gradient,
                x,
                between.mask,
                moments,
                sums * (index == 0),
                weight,
                bias,
                eps,
                *share.activation,
            )
            for index, share in enumerate(shares)
        ]
        return None, _total(parts), dweight, dbias, None, None


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fixed: Any, linked: Tensor, residual: Tensor | None, slopes: Any
    ) -> Tensor:
        between, activation, tensors = fixed
        (x, weight, bias, matrix, offset), moments = tensors, between.moments
        affine = weight, bias, between.eps
        if matrix is None:
            transform = _passes.stages_for(x).transform
            y = transform(x, between.mask, residual, moments[None], *affine, *activation)[0]
            gate = choose_gate(y, residual, activation)
        else:
            with _without_autocast(x):
                folded = Folded(x, Convolution(matrix, offset))
                y = folded.transform(residual, moments, *affine, activation)
            gate = None if activation.is_identity() else residual
        ctx.save_for_backward(*tensors, linked, gate, slopes)
        ctx.between, ctx.activation = between, activation._replace(slopes=None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        between, (*tensors, linked, gate, slopes) = ctx.between, ctx.saved_tensors
        x, weight, bias, matrix, offset = tensors
        activation, affine = ctx.activation._replace(slopes=slopes), (weight, bias, between.eps)
        if torch.is_grad_enabled() or between.plain_shares is not None:
            if matrix is None:
                dy, gate, activation = _differentiable.through_gate(dy, gate, activation)
            *share, dmoments, dresidual, dslopes = _differentiable.output_gradients(
                dy, tensors, between.mask, gate, linked, between.eps, activation
            )
            between.plain_shares = [*(between.plain_shares or []), (private.backward_id(), share)]
            return None, dmoments, dresidual if ctx.needs_input_grad[2] else None, dslopes
        if matrix is None:
            collect = _passes.stages_for(x).collect_gradient_sums
            *sums, dslopes, g = collect(
                dy, x, between.mask, gate, between.moments, *affine, *activation
            )
        else:
            with _without_autocast(x):
                folded, dslopes = Folded(x, Convolution(matrix, offset)), None
                *sums, g = folded.collect_gradient_sums(
                    dy, gate, between.moments, *affine, activation
                )
        gradient, ahead = (dy, activation) if g is None else (g, IDENTITY)
        between.shares.append(_Share(private.backward_id(), *sums, gradient, ahead))  # type: ignore[call-arg,arg-type]
        return None, None, gradient if ctx.needs_input_grad[2] else None, dslopes


def _total(parts: Sequence[Any]) -> Tensor:
    return sum(parts[1:], parts[0])


def _without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)
