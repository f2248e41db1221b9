"""`capture_module`: one module's forward and backward as two graphs, in a loop that stays eager."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ...batchnorm.fusion._tracer import run_forward
from ...runtime import _torch_private as private
from ...runtime._torch_private import pytree
from ._arguments import Arguments, Staged
from ._code import obstacle
from ._director import CaptureStats, Director
from ._graphs import Pool, borrowed
from ._interludes import intercepted
from ._rehearsal import Rehearsal
from ._step import gpu_of, is_enclosed
from ._watch import Unwatched, Watch

Module = TypeVar("Module", bound=nn.Module)


def capture_module(module: Module, *, strict: bool = False, max_graphs: int = 32) -> Module:
    """Makes `module` replay its forward and backward as CUDA graphs, in place, and returns it.

    It runs as before on a CPU and without gradients, and so do its copies and pickles.
    `module.forward.stats` counts the calls. The options are those of `capture_step`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"capture_module takes an nn.Module, not {type(module).__name__}.")
    if any(isinstance(m, DataParallel | DistributedDataParallel) for m in module.modules()):
        raise ValueError("capture the module inside the wrapper: capture_module(model.module).")
    forward = module.forward
    if isinstance(forward, _CapturedForward):
        forward = forward.__wrapped__
    vars(module)["forward"] = _CapturedForward(module, forward, strict, max_graphs)
    return module


class _CapturedForward(Unwatched):
    __wrapped__: Callable[..., Any]
    calls_run_forward = True  # so fusion happens inside, and not around this

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], strict: bool, max_graphs: int
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._module, self._fused = module, functools.partial(run_forward, module, forward)
        recorder, roots = _Recorder(self._fused), {"module": module, "forward": forward}
        self._director = Director(self._fused, roots, "", recorder, strict, max_graphs)
        recorder.after_backward = self._director.await_replay

    @property
    def stats(self) -> CaptureStats:
        return self._director.stats

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._call(*args, **kwargs)

    @torch.compiler.disable  # a fused module around this one must not trace it away
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._fused(*args, **kwargs)
        device = gpu_of([self._module])
        # A checkpoint around the module is there to save the memory that a graph would hold.
        is_checkpointed = private.autograd_context()[1] is not None or private.is_in_backward()
        if device is None or is_enclosed() or is_checkpointed or torch.jit.is_tracing():
            return self._fused(*args, **kwargs)
        with torch.cuda.device(device):
            return self._director.call(args, kwargs, device)

    def __reduce__(self) -> Any:
        forward = self.__wrapped__
        return (
            forward.__reduce__() if inspect.ismethod(forward) else (functools.partial, (forward,))
        )


class _Lease:
    """Lives from a replayed forward until its backward, or until autograd drops it."""

    def __init__(self, replay: "_Replay") -> None:
        self.replay = replay


class _Recorder:
    after_backward: Callable[[], None]

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self.lease: Callable[[], _Lease | None] = lambda: None

    def context(self, watch: Watch) -> Hashable:
        return None

    def obstacle(self, watch: Watch, arguments: Arguments) -> str:
        if any(private.tensor_hooks(leaf)[0] for leaf in watch.leaves):
            return obstacle("a parameter has a hook", "", "Remove it, or use capture_step.")
        if any(tensor.requires_grad and tensor.is_cpu for tensor in arguments.tensors):
            return obstacle("an argument on the CPU requires a gradient", "", "Move it to the GPU.")
        return ""

    def is_busy(self) -> bool:
        return self.lease() is not None

    def forget(self) -> None:
        pass

    def record(self, pool: Pool, watch: Watch, arguments: Arguments, seen: Rehearsal) -> "_Replay":
        return _Replay(self, pool, watch.leaves, arguments)


class _Replay:
    def __init__(
        self, recorder: _Recorder, pool: Pool, leaves: list[Tensor], arguments: Arguments
    ) -> None:
        self.recorder, self.leaves = recorder, leaves
        self.staged = Staged([tensor.detach() for tensor in arguments.tensors], pool.device)
        for own, given in zip(self.staged.tensors, arguments.tensors, strict=True):
            own.requires_grad_(given.requires_grad)
        sources = [*self.staged.tensors, *leaves]
        with pool.recording(leaves), intercepted((), _refuse_interlude):
            result = arguments.call(recorder.forward, self.staged.tensors)
            self.forward = pool.cut()
            self.result, self.structure = pytree.tree_flatten(result)
            outputs = [output for output in self.result if isinstance(output, Tensor)]
            self.reaches = [_reached(output, sources) for output in outputs]
            wanted = sorted(set().union(*self.reaches))
            pool.begin()
            upstream = {i: torch.empty_like(y) for i, y in enumerate(outputs) if self.reaches[i]}
            found: Any = wanted and torch.autograd.grad(
                [outputs[i] for i in upstream],
                [sources[i] for i in wanted],
                [*upstream.values()],
                allow_unused=True,
            )
            self.backward = pool.cut()
        self.staged.note_changes()
        gradients = {i: g for i, g in zip(wanted, found, strict=True) if g is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotImplementedError("capture_module cannot return a sparse gradient")
        self.outputs = list(map(borrowed, outputs))
        self.upstream = {index: borrowed(tensor) for index, tensor in upstream.items()}
        self.gradients = {index: borrowed(tensor) for index, tensor in gradients.items()}
        self.result = [Tensor if isinstance(x, Tensor) else x for x in self.result]

    def __call__(self, arguments: Arguments) -> Any:
        self.staged.load(arguments.tensors)
        outputs = iter(_Replayed.apply(self, *arguments.tensors, *self.leaves))
        self.staged.write_back(arguments.tensors)
        leaves = [next(outputs) if leaf is Tensor else leaf for leaf in self.result]
        return pytree.tree_unflatten(leaves, self.structure)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, *sources: Tensor) -> tuple[Tensor, ...]:
        if replay.forward is not None:
            replay.forward.replay()
        outputs = tuple(output.clone() for output in replay.outputs)
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in replay.upstream))
        ctx.set_materialize_grads(False)
        ctx.lease = _Lease(replay)
        replay.recorder.lease = weakref.ref(ctx.lease)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.lease is None:
            raise RuntimeError(
                "a captured module takes one backward for each forward, as its graph reuses the "
                "activations' memory. Add the losses up first, or leave capture_module out."
            )
        replay, ctx.lease = ctx.lease.replay, None
        reached: set[int] = set()
        for index, own in replay.upstream.items():
            if (given := upstream[index]) is None:
                own.zero_()
            else:
                own.copy_(given)
                reached |= replay.reaches[index]
        if replay.backward is not None:
            replay.backward.replay()
        replay.recorder.after_backward()
        # As in eager mode, what only unused outputs depend on gets no gradient.
        places = [index for index in replay.gradients if index in reached]
        copies = private.foreach_clone([replay.gradients[index] for index in places])
        gradients = dict(zip(places, copies, strict=True))
        return None, *map(gradients.get, range(len(ctx.needs_input_grad) - 1))


def _reached(output: Tensor, sources: Sequence[Tensor]) -> set[int]:
    """The places of the sources that `output` has a gradient for."""
    places = {id(source): index for index, source in enumerate(sources)}
    if output.grad_fn is None:
        return {places[id(output)]} if output.requires_grad else set()
    found, seen, pending = set(), {output.grad_fn}, [output.grad_fn]
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            if id(node.variable) not in places:
                raise NotImplementedError("it trains a tensor that is not one of its parameters")
            found.add(places[id(node.variable)])
        following = {source for source, _ in node.next_functions if source is not None} - seen
        seen |= following
        pending += following
    return found


def _refuse_interlude(*_: Any) -> None:
    raise NotImplementedError("only capture_step can run an uncaptured function")
