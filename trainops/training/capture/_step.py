"""`capture_step`: a whole training step as graphs, with the optimiser between them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...runtime import _torch_private as private
from ...runtime._torch_private import pytree
from ._arguments import Arguments, Staged, is_input
from ._code import obstacle
from ._director import CaptureStats, Director
from ._gradients import GradientHomes
from ._graphs import Pool, borrowed
from ._interludes import intercepted, is_intercepting
from ._rehearsal import Rehearsal
from ._watch import Unwatched, Watch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class CapturedStep(Unwatched, Generic[Parameters, Result]):
    def __init__(
        self, step: Callable[Parameters, Result], models: list[nn.Module], director: Director
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._models, self._director = step, models, director

    @property
    def stats(self) -> CaptureStats:
        return self._director.stats

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        device = gpu_of(self._models)
        if device is None or is_enclosed():
            self.stats.eager_steps += 1
            self.stats.reasons["not on a GPU" if device is None else "inside another capture"] += 1
            return self._step(*args, **kwargs)
        with torch.cuda.device(device):
            return self._director.call(args, kwargs, device)


def capture_step(
    step: Callable[Parameters, Result],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    strict: bool = False,
    max_graphs: int = 32,
) -> CapturedStep[Parameters, Result]:
    """Returns `step` as a function that replays it as a CUDA graph. On a CPU it just calls it.

    The first calls are ordinary eager steps. A step that a graph cannot stand for stays eager,
    after one warning that says why. The function's `.stats` counts both. Every rank must call it
    equally often.

    Args:
        step: Forward, loss, backward, clipping and `optimizer.step()`. Takes and returns tensors
            and Python values, alone or in tuples, lists and dicts.
        strict: Raises CaptureError in place of that warning.
        max_graphs: How many kinds of call, such as shapes of the batch, may have a graph.
    """
    if not callable(step):
        raise TypeError(f"step must be the function to capture, not {type(step).__name__}.")
    models, optimizers = (
        _listed("model", model, nn.Module),
        _listed("optimizer", optimizer, Optimizer),
    )
    roots = {"step": step, "model": model, "optimizer": optimizers}
    inner = inspect.unwrap(getattr(step, "func", step))
    home = getattr(inner, "__module__", None) or ""
    return CapturedStep(
        step, models, Director(step, roots, home, _Recorder(step), strict, max_graphs)
    )


def _listed(name: str, value: Any, kind: type) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, kind) for each in values):
        raise TypeError(
            f"{name} must be one {kind.__name__} or a list of them, not {type(value).__name__}."
        )
    return values


def gpu_of(models: Sequence[nn.Module]) -> torch.device | None:
    if not torch.cuda.is_initialized():
        return None
    return next((p.device for model in models for p in model.parameters() if p.is_cuda), None)


def is_enclosed() -> bool:
    """Whether a capture around this call, ours or the user's, takes care of it."""
    return is_intercepting() or torch.cuda.is_current_stream_capturing()


class _Recorder:
    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._homes: dict[Tensor, Tensor] = {}

    def context(self, watch: Watch) -> Hashable:
        """Backward writes a gradient that is absent, and adds to one that is there."""
        return tuple([leaf.grad is None for leaf in watch.leaves])

    def obstacle(self, watch: Watch, arguments: Arguments) -> str:
        if any(tensor.requires_grad for tensor in arguments.tensors):
            return obstacle(
                "an argument requires a gradient", "", "Detach it, or use capture_module."
            )
        return ""

    def is_busy(self) -> bool:
        return False

    def forget(self) -> None:
        self._homes = {}

    def record(self, pool: Pool, watch: Watch, arguments: Arguments, seen: Rehearsal) -> "_Replay":
        homes = GradientHomes(self._homes, watch.leaves, seen.dense)
        staged, at_entry = Staged(arguments.tensors, pool.device), homes.settle()
        actions: list[Callable[[], Any]] = []

        def end_graph() -> None:
            gradients, graph = homes.settle(), pool.cut()
            actions.extend([graph.replay] if graph else [])
            actions.append(partial(homes.assign, gradients))

        def interlude(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            end_graph()
            leaves, structure = pytree.tree_flatten((args, kwargs))
            made = [i for i, x in enumerate(leaves) if is_input(x) and not watch.knows(x)]
            leaves = [borrowed(x) if i in made else x for i, x in enumerate(leaves)]
            actions.append(partial(_call_with_copies, function, leaves, structure, made))
            pool.begin()

        try:
            with pool.recording(watch.leaves), intercepted(watch.eager_objects, interlude):
                result = arguments.call(self._step, staged.tensors)
                end_graph()
        finally:
            homes.assign(at_entry)
        staged.note_changes()
        return _Replay(staged, homes, actions, pytree.tree_map_only(Tensor, borrowed, result))


class _Replay:
    def __init__(
        self, staged: Staged, homes: GradientHomes, actions: list[Callable[[], Any]], result: Any
    ) -> None:
        self._staged, self._homes, self._actions, self._result = staged, homes, actions, result

    def __call__(self, arguments: Arguments) -> Any:
        self._staged.load(arguments.tensors)
        self._homes.settle()
        for action in self._actions:
            action()
        self._staged.write_back(arguments.tensors)
        return pytree.tree_map_only(Tensor, Tensor.clone, self._result)


def _call_with_copies(function: Any, leaves: list[Any], structure: Any, made: list[int]) -> None:
    """Of the tensors that the graph made, since the function may keep them."""
    copies = [x.clone() if index in made else x for index, x in enumerate(leaves)]
    args, kwargs = pytree.tree_unflatten(copies, structure)
    function(*args, **kwargs)
    for index in made:
        if private.version(copies[index]):
            leaves[index].copy_(copies[index])
