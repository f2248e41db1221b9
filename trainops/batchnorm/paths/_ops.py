"""The two passes as a pair of ops: for compiled graphs, a CPU, and groups that are not NCCL's.

They change no input. The running statistics are updated outside them, where a compiler sees it.
Each returns those of its tensors that exist, since an op cannot return None.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ..stages._activations import LINEAR, SILU, Activation, choose_gate
from ..stages._arithmetic import update_running
from ..stages._checks import check_count
from ..stages._fold import Convolution
from ..stages._pool import Pool, max_pool
from . import _passes, _plain
from ._call import NO_UPDATE, Call, Inputs, Outcome
from ._exchange import group_of, handle_for
from ._native import native_op
from ._replayed import is_repeated, skips_unused
from ._sites import note_outcome

OPERANDS = (
    "Tensor x, Tensor? mask, Tensor? residual, Tensor? convolution_weight, "
    "Tensor? convolution_bias, Tensor? weight, Tensor? bias, float eps, int curve, float slope, "
    "float? ceiling, bool comes_first, Tensor? slopes, int[]? window"
)
_library = torch.library.Library("_trainops_passes", "DEF")
# Gives y, the moments of all ranks, and what backward needs beside them, `applied` last.
_library.define(f"forward(str? group, Tensor? key, str[] outcome, {OPERANDS}) -> Tensor[]")
# Gives `Inputs`. The residual is what `choose_gate` kept.
_library.define(
    "backward(Tensor dy, Tensor moments, Tensor? applied, Tensor[] kept, str? group, Tensor? key, "
    f"bool batch_statistics, {OPERANDS}) -> Tensor[]"
)
_OPS = torch.ops._trainops_passes


def call_of(x: Tensor, mask: Any, residual: Any, matrix: Any, offset: Any, *rest: Any) -> Call:
    weight, bias, eps, *activation, window = rest
    return Call(
        x,
        weight,
        bias,
        eps,
        Activation(*activation),
        residual,
        mask,
        convolution=None if matrix is None else Convolution(matrix, offset),
        pool=Pool(*window) if window else None,
    )


def with_kept(call: Call, kept: Tensor | None = None) -> Call:
    convolution = call.convolution and call.convolution._replace(kept=kept)
    return call._replace(convolution=convolution)


def _operands(call: Call) -> tuple[Any, ...]:
    window = call.pool and list(call.pool)
    return call.x, call.mask, call.residual, *call.inputs()[1:3], *call.settings(), window


def run(call: Call) -> Tensor:
    (y,), moments = run_together([call], [])
    if call.running.mean is not None:
        if type(call.x) is not Tensor:  # a checkpoint around a compiled graph runs it twice
            moments = moments * _is_first_run(moments.device)
        update_running(moments, *call.running)
    return y


def run_together(calls: Sequence[Call], streams: Sequence[Any]) -> tuple[list[Tensor], Tensor]:
    """Each call's output and the moments of all, from one autograd node. It updates no buffer."""
    inputs = [tensor for call in calls for tensor in call.inputs()]
    *outputs, moments = _Passes.apply(calls, streams, *inputs)
    return outputs, moments


def backward(dy: Tensor, moments: Tensor, kept: Sequence[Tensor], call: Call) -> Inputs:
    options = call.group, call.key, call.batch_statistics
    present = _OPS.backward.default(dy, moments, call.applied, kept, *options, *_operands(call))
    found = [None if tensor is None else present.pop(0) for tensor in call.inputs()[:-1]]
    if call.convolution is not None and (matrix := call.convolution.weight).stride(1) == 1:
        # DDP wants the gradient to share the strides of the weight's sides of 1.
        found[1] = found[1].as_strided(matrix.shape, (matrix.shape[1], *matrix.stride()[1:]))  # type: ignore[union-attr]
    return Inputs(*found, *present)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: Sequence[Call], streams: Any, *_: Any) -> tuple[Tensor, ...]:
        first, saved = calls[0], []
        with _on_streams(streams):
            if len(calls) > 1:
                results: Any = _passes.forward(calls)
            else:
                options = first.group, first.key, list(first.outcome)
                results = [_OPS.forward.default(*options, *_operands(first))]
        for call, (y, moments, *kept) in zip(calls, results, strict=True):
            gate = None if call.convolution and y.is_cuda else _gate(y, call)
            applied = kept.pop() if call.keeps_applied() else None
            saved += [*call.inputs()[:-1], gate, call.mask, applied, moments, *kept]
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(results[0][1])
        ctx.set_materialize_grads(False)
        ctx.blanks = [(y.shape, y.dtype, y.device) for y, *_ in results]
        bare = first._replace(mask=None, running=NO_UPDATE)
        ctx.call, ctx.streams = bare.with_inputs(Inputs(None)), streams
        ctx.own_edges = sum(tensor is not None for tensor in first.inputs()[:5])
        return *(y for y, *_ in results), results[0][1]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if all(dy is None for dy in upstream) and skips_unused():
            return (None,) * len(ctx.needs_input_grad)
        dys = [  # without a gradient, the other ranks still expect this one
            torch.zeros(shape, dtype=dtype, device=device) if dy is None else dy
            for dy, (shape, dtype, device) in zip(upstream, ctx.blanks, strict=False)
        ]
        saved, size = ctx.saved_tensors, len(Inputs._fields)
        each = len(saved) // len(dys)
        parts = [saved[start : start + each] for start in range(0, len(saved), each)]
        calls = [
            ctx.call.with_inputs(Inputs(*p[:size]))._replace(mask=p[size], applied=p[size + 1])
            for p in parts
        ]
        moments, kept = [part[size + 2] for part in parts], parts[0][size + 3 :]
        if len(calls) == 1 and type(dys[0]) is Tensor and not _needs_exchange(ctx):
            calls = [calls[0]._replace(group=None)]
        with _on_streams(ctx.streams):
            is_batched = type(dys[0]) is Tensor and not private.has_storage(dys[0])
            if torch.is_grad_enabled() or is_batched:
                found = _plain.gradients(dys, [with_kept(call, *kept[:1]) for call in calls])
            elif len(calls) > 1:
                found = _passes.backward(dys, moments, calls)
            else:
                found = [backward(dys[0], moments[0], kept, calls[0])]
        flat = [
            gradient
            for dy, own in zip(dys, found, strict=True)
            for gradient in (*own[:-1], dy if own.residual is None else own.residual)
        ]
        needs = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *(g if is_needed else None for g, is_needed in zip(flat, needs, strict=True)),
        )


def _gate(y: Tensor, call: Call) -> Tensor | None:
    is_folded = call.convolution is not None  # the plain stages then compute y again
    return call.residual if is_folded else choose_gate(y, call.residual, call.activation)


def _needs_exchange(ctx: Any) -> bool:
    """Not in a pass that wants the residual's gradient alone: an unfused rank would make none."""
    nodes = [node for node, _ in ctx.next_functions[: ctx.own_edges]]
    return any(node is not None and private.will_run(node) for node in nodes)


@contextmanager
def _on_streams(streams: Sequence[torch.cuda.Stream | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for stream in reversed(streams):
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
        yield


@torch.library.impl(_library, "forward", "CompositeExplicitAutograd")
def _(group: str | None, key: Tensor | None, outcome: list[str], *operands: Any) -> list[Tensor]:
    call = call_of(*operands)._replace(group=group, key=key, outcome=Outcome(*outcome))
    note_outcome(call)
    if (handle := handle_for(call)) is None or call.mask is not None:
        return [*_passes.forward([call])[0]]
    if call.x.numel() == call.x.shape[1]:
        check_count(1 if group is None else group_of(group).size())
    return native_op("forward")(call.x, *operands[2:], handle)


@torch.library.impl(_library, "backward", "CompositeExplicitAutograd")
def _(dy: Tensor, moments: Tensor, applied: Any, kept: Any, *others: Any) -> Any:
    group, key, is_batch, *rest = others
    call = call_of(*rest)._replace(group=group, key=key, batch_statistics=is_batch, applied=applied)
    if (handle := handle_for(call)) is None or call.mask is not None:
        return [g for g in _passes.backward([dy], [moments], [call], *kept)[0] if g is not None]
    return native_op("backward")(
        dy, call.x, call.residual, moments, applied, kept, *rest[3:], handle, is_batch
    )


def _fake_output(call: Call) -> Tensor:
    x, last = call.x, torch.channels_last
    if call.convolution is not None:
        shape = x.shape[0], len(call.convolution.weight), *x.shape[2:]
        layout = last if x.is_contiguous(memory_format=last) else torch.contiguous_format
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    if call.pool is None:
        return torch.empty_like(x)
    layout = torch.contiguous_format if x.is_contiguous() else last
    return torch.empty_like(max_pool(x, call.pool), memory_format=layout)


@torch.library.register_fake("_trainops_passes::forward", lib=_library)
def _(group: Any, key: Any, outcome: Any, *operands: Any) -> list[Tensor]:
    call = call_of(*operands)
    x, y, kept = call.x, _fake_output(call), []
    inputs, outputs = x.shape[1], y.shape[1]
    if call.pool is not None:
        kept = [torch.empty_like(y), torch.empty_like(y, dtype=torch.uint8)]
    elif call.convolution is not None and x.is_cuda:  # as in csrc/batchnorm/folded.cpp
        kept = [x.new_empty(6 * (inputs + 2) * outputs + 6 * inputs, dtype=torch.uint8)]
        if call.activation.curve == LINEAR and not call.activation.is_identity():
            kept.append(
                x.new_empty(x.numel() // inputs, (outputs + 31) // 32 * 4, dtype=torch.uint8)
            )
    elif call.convolution is not None:
        kept = [x.new_empty(outputs, inputs + 1)]
    if call.keeps_applied():
        kept.append(x.new_empty(2, outputs, dtype=torch.float64))
    return [y, x.new_empty(1 + 2 * outputs, dtype=torch.float64), *kept]


@torch.library.register_fake("_trainops_passes::backward", lib=_library)
def _(dy: Tensor, moments: Tensor, applied: Any, kept: Any, *others: Any) -> Any:
    call = call_of(*others[3:])
    learned = [t.new_empty(t.shape) for t in call.inputs()[1:-1] if t is not None]
    has_gate = call.residual is not None or (call.convolution is not None and len(kept) > 1)
    return [torch.empty_like(call.x), *learned, *([_fake_output(call)] if has_gate else [])]


@torch.library.custom_op("_trainops_passes::is_first_run", mutates_args=())
def _is_first_run(device: torch.device) -> Tensor:
    """It takes no tensor, so that the compiler merges all of a graph's calls into one."""
    return torch.full((), not is_repeated(), device=device)


@_is_first_run.register_fake
def _(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.bool, device=device)


# The names in stored torch.export programs. Each gives y and the moments.
_stored = torch.library.Library("trainops", "FRAGMENT")
_stored.define(
    "batch_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool silu, "
    "float slope, str? group_name) -> (Tensor, Tensor)"
)
_stored.define(
    "masked_batch_norm(Tensor x, Tensor mask, Tensor? weight, Tensor? bias, float eps, "
    "float slope, str? group_name) -> (Tensor, Tensor)"
)


@torch.library.impl(_stored, "batch_norm", "CompositeImplicitAutograd")
def _(
    x: Any, residual: Any, w: Any, b: Any, eps: float, silu: bool, slope: float, name: Any
) -> Any:
    activation = SILU if silu else Activation(LINEAR, slope)
    (y,), moments = run_together([Call(x, w, b, eps, activation, residual, group=name)], [])
    return y, moments


@torch.library.impl(_stored, "masked_batch_norm", "CompositeImplicitAutograd")
def _(x: Any, mask: Any, w: Any, b: Any, eps: float, slope: float, name: Any) -> Any:
    call = Call(x, w, b, eps, Activation(LINEAR, slope), mask=mask, group=name)
    (y,), moments = run_together([call], [])
    return y, moments
