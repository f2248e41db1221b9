"""Runs a fused module's forward through TorchDynamo.

A forward that Dynamo takes whole is one graph. One that it does not is cut at its breaks if it
calls layers itself, and else runs as written: a detector's matching and loss stay plain Python. The
modules that it calls then do the same, each for itself.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _dynamo_private as dynamo
from ...runtime import _torch_private as private
from ._backend import compile_graph
from .rules._graph import users_line

TRACER = "_trainops_tracer"  # the attribute of a fused module
# By a module's id, a weak reference to what replays its graphs: a `Part` of trainops/replay.
CAPTURED: dict[int, Callable[[], Any]] = {}
_MOST_TRACES = 12  # of one function, in training and again in evaluation
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class Tracer:
    """Graphs take parameters as inputs, so copies of a module share one. A pickle starts anew."""

    __slots__ = ("bypass", "entry", "failures", "shapes", "traces")

    def __init__(self) -> None:
        self.entry = make_entry()
        # Each by the code, the module's mode and the gradient mode.
        self.traces: Counter[Any] = Counter()
        self.shapes: dict[Any, list[Any]] = {}  # of the first trace
        self.failures: dict[Any, str] = {}
        self.bypass = ""  # why the last call was not offered to Dynamo

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __reduce__(self) -> Any:
        return Tracer, ()


def _entry(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def make_entry() -> Any:
    """Dynamo keeps graphs with their code, and puts their functions into its globals."""
    return FunctionType(
        _entry.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__}
    )


class _Visit:
    """One call of a module. `code` is that of the entry, or None once the forward is being cut."""

    __slots__ = ("code", "failures", "module", "part", "state", "tracer")

    def __init__(self, tracer: Tracer, module: nn.Module, part: Any) -> None:
        self.tracer, self.module, self.code = tracer, module, tracer.entry.__code__
        self.part = part
        self.state = module.training, torch.is_grad_enabled()
        self.failures: dict[Any, str] = {}


class _NotWhole(Exception):
    """Leaves the entry before it has run anything."""


_thread = threading.local()


def call_override(module: nn.Module) -> Callable[..., Any] | None:
    """What stands in for a module's call. The user's own compiler gets the module as it is."""
    if _is_being_traced() or (TRACER not in module.__dict__ and id(module) not in CAPTURED):
        return None
    return functools.partial(_call, module) if dynamo.callback() in (None, _on_frame) else None


@torch.compiler.assume_constant_result
def _is_being_traced() -> bool:
    return dynamo.is_tracing()


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outer = dynamo.set_callback(None)
    try:
        forward, part = module.forward, part_of(module)
        if part is None or not part.has_own_forward():  # which calls run_forward itself
            forward = functools.partial(run_forward, module, forward)
        return private.call_with_forward(module, forward, args, kwargs)
    finally:
        dynamo.set_callback(outer)


def run_forward(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward`, which is the module's: fused and replayed, as far as the module is."""
    tracer, part = vars(module).get(TRACER), part_of(module)
    if part is None or not part.is_active():
        return _traced_call(tracer, module, None, forward, args, kwargs)
    with part.call():
        forward = part.stand_in_for(forward)
        return _traced_call(tracer or part.tracer, module, part, forward, args, kwargs)


def part_of(module: nn.Module) -> Any:
    reference = CAPTURED.get(id(module))
    return reference and reference()


def _traced_call(
    tracer: Tracer | None, module: nn.Module, part: Any, forward: Any, args: Any, kwargs: Any
) -> Any:
    if tracer is None:
        return forward(*args, **kwargs)
    tracer.bypass = _bypass(module, args, part)
    if tracer.bypass:
        return forward(*args, **kwargs)
    outer, visit = getattr(_thread, "visit", None), _Visit(tracer, module, part)
    _thread.visit = visit
    try:
        result = _run(visit, forward, args, kwargs)
    finally:
        _thread.visit = outer
    # Only now is it known that the fault was not the caller's.
    tracer.failures.update(visit.failures)
    return result


def _run(visit: _Visit, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if (visit.code, visit.state) not in visit.tracer.failures:
        try:
            return _under(_on_frame, visit.tracer.entry, (forward, args, kwargs), {})
        except _NotWhole:
            pass
    if not calls_layers(visit.module, visit.part is not None):
        return forward(*args, **kwargs)
    visit.code = None
    return _under(_on_frame, without_loop(visit.module, forward), args, kwargs)


def _under(callback: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = dynamo.set_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        dynamo.set_callback(outer)


def _bypass(module: nn.Module, args: tuple[Any, ...], part: Any) -> str:
    if torch.is_inference_mode_enabled():
        return "it ran in inference mode"
    if private.is_intercepted() or torch.compiler.is_exporting() or dynamo.callback() is not None:
        return "a tracer, a transform, a dispatch mode or anomaly detection was watching"
    if private.has_global_hooks():
        return "a hook was watching all modules"
    if private.is_replica(module):
        return "it ran under DataParallel"
    if any(type(x) is not Tensor and isinstance(x, Tensor | torch.fx.Proxy) for x in args):
        return "its input was a tensor subclass"
    if not (module.training or part or getattr(next(module.parameters(), None), "is_cuda", True)):
        return "evaluation on a CPU gains nothing from it"
    return ""


def _on_frame(frame: Any, *rest: Any) -> Any:
    visit, code = _thread.visit, frame.f_code
    if code is not visit.code:
        modules = [value for value in frame.f_locals.values() if isinstance(value, nn.Module)]
        if visit.code is not None or not any(module is visit.module for module in modules):
            # A wrapper, such as a decorator's, may yet call the module's forward.
            return dynamo.run_as_written(visit.code is not None or bool(modules))
    place = code, visit.state
    if place not in visit.tracer.failures and place not in visit.failures:
        try:
            if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
                return _trace(visit, place, (frame, *rest))
        except Exception as error:
            visit.failures[place] = _cause(error)
    if code is visit.code:
        raise _NotWhole
    return dynamo.run_as_written(False)


def _trace(visit: _Visit, place: Any, request: tuple[Any, ...]) -> Any:
    tracer = visit.tracer
    # A checkpoint must repeat its forward in the same way.
    if tracer.traces[place] >= _MOST_TRACES and not private.is_in_backward():
        raise RuntimeError(f"what it reads has changed {_MOST_TRACES} times, as a counter would")
    values = private.pytree.tree_leaves(dict(request[0].f_locals))
    shapes = [value.shape for value in values if isinstance(value, Tensor)]
    is_dynamic = tracer.shapes.setdefault(place, shapes) != shapes
    options = {"whole": visit.code is not None, "dynamic": is_dynamic, "dry": False}
    answer = dynamo.trace(_compile, request, **options)
    tracer.traces[place] += 1
    return answer


def _compile(graph: Any, inputs: list[Any]) -> Callable[..., Any]:
    """A graph serves every module that shares its code, captured or not."""
    parts = () if _thread.visit.part else filter(None, map(part_of, _thread.visit.module.modules()))
    captured = {id(p) for part in parts if part.is_active() for p in part.module.parameters()}
    if not captured.isdisjoint(map(id, inputs)):
        raise RuntimeError("a part of it is captured")
    fused = compile_graph(graph, inputs, TRACER in vars(_thread.visit.module))

    def run(*args: Any) -> Any:
        visit = _thread.visit
        return (visit.part.replayer(graph, bool(visit.code)) if visit.part else fused)(*args)

    return run


def _cause(error: Exception) -> str:
    inner = getattr(error, "inner_exception", error)
    cause = str(inner).strip().partition("\n")[0] or type(inner).__name__
    line = users_line((frame.filename, frame.lineno) for frame in dynamo.user_stack(error))
    return f"{cause} ({line})" if line else cause


def calls_layers(module: nn.Module, is_captured: bool) -> bool:
    """Whether it has layers that gain from a graph, also in a container such as a shortcut's."""
    parts = [[*c.children()] if type(c) in _CONTAINERS else [c] for c in module.children()]
    own = [module, *(m for part in parts for m in part)]
    if any(isinstance(m, private.BatchNorm) for m in own):
        return True
    has_weights = any(private.own_parameters(m) and not private.children(m) for m in own)
    return is_captured and (has_weights or any(len(part) > 3 for part in parts))


def without_loop(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo cannot resume inside a loop, so that of a Sequential is written out."""
    kind, function = type(module), getattr(forward, "__func__", None)
    if function is not nn.Sequential.forward or any(
        getattr(kind, name, None) is not getattr(nn.Sequential, name)
        for name in ("__iter__", "__getitem__")
    ):
        return forward
    return functools.partial(_written_out(len(module)), module)  # type: ignore[arg-type]


@functools.cache
def _written_out(length: int) -> Any:
    steps = "".join(f"    input = self[{index}](input)\n" for index in range(length))
    source, names = f"def forward(self, input):\n{steps}    return input\n", {"__name__": __name__}
    exec(compile(source, "<trainops Sequential>", "exec"), names)
    return names["forward"]


def first_graph(forward: Callable[..., Any], args: Any, see: Callable[..., None]) -> None:
    """Shows `see` as much of a call as one graph holds. Nothing runs."""

    def on_frame(*request: Any) -> None:
        _thread.see = see
        try:
            dynamo.trace(_show, request, whole=False, dynamic=False, dry=True)
        finally:
            _thread.see = None
            raise _NotWhole

    with suppress(_NotWhole):
        _under(on_frame, make_entry(), (forward, args, {}), {})


def _show(module: Any, inputs: list[Any]) -> Any:
    _thread.see(module, inputs)
    raise _NotWhole


def hide_from_compilers() -> None:
    dynamo.never_trace(call_override, _is_being_traced, _call, _under)
    dynamo.never_trace(dynamo.callback, dynamo.set_callback, dynamo.is_tracing)
