"""`capture_step`, `capture_module` and `uncaptured`."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from ..batchnorm.fusion._tracer import part_of, run_forward
from ._capture import MOST_GRAPHS, Capture, CaptureStats

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Module = TypeVar("Module", bound=nn.Module)


class CapturedStep(Generic[Parameters, Result]):
    def __init__(self, step: Callable[Parameters, Result], capture: Capture) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._capture = step, capture

    @property
    def stats(self) -> CaptureStats:
        return self._capture.stats

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Waking autograd's own thread, whose caches are cold, takes longer than a replay.
        with self._capture.call(), torch.autograd.set_multithreading_enabled(False):
            return self._step(*args, **kwargs)


def capture_step(
    step: Callable[Parameters, Result],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    strict: bool = False,
    max_graphs: int = MOST_GRAPHS,
) -> CapturedStep[Parameters, Result]:
    """Returns `step` as a function in which the models replay their graphs as CUDA graphs.

    The step's own Python runs as written, with the loss and the optimiser. The function's `.stats`
    counts the calls, and `fusion_report(model)` tells what is replayed.

    Args:
        strict: Raises CaptureError where it would warn that something stays eager.
        max_graphs: How many kinds of call, such as shapes of the batch, a graph may keep.
    """
    if not callable(step):
        raise TypeError(f"step must be the function to capture, not {type(step).__name__}.")
    models = _listed("model", model, nn.Module)
    _listed("optimizer", optimizer, Optimizer)
    name = getattr(step, "__qualname__", type(step).__name__)
    return CapturedStep(step, Capture(name, models, strict, max_graphs))


def _listed(name: str, value: Any, kind: type) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, kind) for each in values):
        raise TypeError(
            f"{name} must be one {kind.__name__} or a list of them, not {type(value).__name__}."
        )
    return values


def capture_module(
    module: Module, *, strict: bool = False, max_graphs: int = MOST_GRAPHS
) -> Module:
    """Makes `module` and its parts replay their graphs in every call, in place, and returns it.

    Its copies and pickles run as before. `module.forward.stats` counts the calls, and
    `del module.forward` undoes it. The options are those of `capture_step`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"capture_module takes an nn.Module, not {type(module).__name__}.")
    if any(isinstance(m, DataParallel | DistributedDataParallel) for m in module.modules()):
        raise ValueError("capture the module inside the wrapper: capture_module(model.module).")
    forward = module.forward
    if isinstance(forward, _CapturedForward):
        forward = forward.uncaptured
    capture = Capture(type(module).__name__, [module], strict, max_graphs)
    vars(module)["forward"] = own = _CapturedForward(module, forward, capture)
    capture.is_active = functools.partial(_is_in_place, module, weakref.ref(own))
    if (part := part_of(module)) is not None:
        part.has_own_forward = capture.is_active
    return module


def _is_in_place(module: nn.Module, own: Callable[[], Any]) -> bool:
    """A trainer may have wrapped it."""
    return own() is not None and "forward" in vars(module)


class _CapturedForward:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], capture: Capture) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._module, self._capture, self.uncaptured = module, capture, forward

    @property
    def stats(self) -> CaptureStats:
        return self._capture.stats

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.uncaptured(*args, **kwargs)
        return self._call(*args, **kwargs)

    @torch.compiler.disable  # a fused module around this one must not trace it away
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        with self._capture.call():
            return run_forward(self._module, self.uncaptured, *args, **kwargs)

    def __reduce__(self) -> Any:
        forward = self.uncaptured
        return (
            forward.__reduce__() if inspect.ismethod(forward) else (functools.partial, (forward,))
        )


def uncaptured(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps `function` out of every graph, also where a model calls it."""
    return torch.compiler.disable(function)
