"""The layer in plain torch that autograd sees through: for double backward and torch.func.

A backward under `create_graph` repeats its part of the forward here, and differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ..stages import _arithmetic
from ..stages._activations import CURVES, IDENTITY, Activation, activate
from ..stages._pool import Pool, max_pool
from ..stages._settings import Settings, check_count
from ._call import Call

Optional = Tensor | None


def run(call: Call) -> Tensor:
    moments = moments_of([(call.x, call.mask)], call.group)
    y = _output(call.x, call.mask, call.residual, moments, call.settings())
    _arithmetic.update_running(moments.detach(), *call.running)
    return y


def moments_of(parts: Sequence[tuple[Tensor, Optional]], group: ProcessGroup | None) -> Tensor:
    """Of this process's inputs and masks, and those of the other ranks."""
    device = parts[0][0].device
    rows = torch.stack([_arithmetic.collect_moments(*part).to(device) for part in parts])
    moments = _arithmetic.merge_moments(rows)
    if group is not None:
        around = 0, 0, group.rank(), group.size() - 1 - group.rank()
        moments = _arithmetic.merge_moments(_Sum.apply(F.pad(moments[None], around), group))
        check_count(moments[0].item())
    return moments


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


def through_gate(
    dy: Tensor, gate: Optional, activation: Activation
) -> tuple[Tensor, Optional, Activation]:
    """(dy, residual, activation) that give the same gradients, from what `choose_gate` kept."""
    curve = CURVES[activation.curve]
    if gate is None or not curve.gradient_from_output:
        return dy, gate, activation
    return curve.backward(dy, gate.detach(), activation), None, IDENTITY


def whole_gradients(
    parts: Sequence[Any], group: ProcessGroup | None
) -> list[tuple[Any, Optional, Optional, Optional]]:
    """(dx, dweight, dbias, dresidual) for each `BackwardPart`."""
    passed = [through_gate(part.dy, part.gate, part.settings.activation) for part in parts]

    def forward(*flat: Any) -> list[Tensor]:
        moments = moments_of(list(zip(flat[::4], (p.mask for p in parts), strict=True)), group)
        return [
            _output(x, part.mask, residual, moments, Settings(w, b, part.settings.eps, activation))
            for (x, w, b, residual), part, (*_, activation) in zip(
                _in_fours(flat), parts, passed, strict=True
            )
        ]

    inputs = [(p.x, *p.settings[:2], r) for p, (_, r, _) in zip(parts, passed, strict=True)]
    found = _gradients(forward, [t for four in inputs for t in four], [dy for dy, *_ in passed])
    return [
        (dx, dweight, dbias, dy if dresidual is None else dresidual)
        for (dx, dweight, dbias, dresidual), (dy, *_) in zip(_in_fours(found), passed, strict=True)
    ]


def output_gradients(
    dy: Tensor,
    tensors: Sequence[Optional],
    mask: Optional,
    residual: Optional,
    moments: Tensor,
    eps: float,
    activation: Activation,
    pool: Pool | None = None,
) -> list[Optional]:
    """Of `tensors`, the moments, the residual and the slopes, for a call in two halves.

    `tensors` are x, the layer's weight and bias, and a folded convolution's.
    """
    after = IDENTITY if activation.comes_first else activation

    def forward(x: Any, w: Any, b: Any, matrix: Any, offset: Any, *rest: Any) -> list[Tensor]:
        moments, residual, slopes = rest
        x, settings = (
            _source(x, matrix, offset, activation),
            Settings(w, b, eps, after._replace(slopes=slopes)),
        )
        return [max_pool(_output(x, mask, residual, moments, settings), pool)]

    found = _gradients(forward, [*tensors, moments, residual, activation.slopes], [dy])
    return found if residual is not None else [*found[:-2], dy, found[-1]]


def statistics_gradients(
    dmoments: Tensor,
    tensors: Sequence[Optional],
    mask: Optional,
    activation: Activation,
    group: ProcessGroup | None,
) -> list[Optional]:
    """What the moments pass on to `tensors`."""

    def forward(x: Any, _: Any, __: Any, matrix: Any, offset: Any) -> list[Tensor]:
        return [moments_of([(_source(x, matrix, offset, activation), mask)], group)]

    return _gradients(forward, tensors, [dmoments])


def _source(x: Tensor, matrix: Optional, offset: Optional, activation: Activation) -> Tensor:
    if matrix is not None:
        return F.conv2d(x, matrix.to(x.dtype), None if offset is None else offset.to(x.dtype))
    return activate(x, activation) if activation.comes_first else x


def _output(
    x: Tensor, mask: Optional, residual: Optional, moments: Tensor, settings: Settings
) -> Tensor:
    return _arithmetic.transform(x, mask, residual, moments[None].to(x.device), *settings.flat())[0]


def _gradients(
    function: Callable[..., list[Tensor]], inputs: Sequence[Optional], upstream: list[Tensor]
) -> list[Optional]:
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


def _in_fours(values: Sequence[Any]) -> list[Sequence[Any]]:
    return [values[start : start + 4] for start in range(0, len(values), 4)]
