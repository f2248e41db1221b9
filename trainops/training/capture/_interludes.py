"""Calls inside a step that run eagerly on every replay, between one graph and the next.

So any optimiser, scheduler and scaler works with torch's own code and state, and nothing that they
read is frozen. The host runs them while the GPU is still busy with the graph before.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_handler: ContextVar[Handler | None] = ContextVar("interludes", default=None)


class Uncaptured:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (handle := _handler.get()) is None:
            return self._function(*args, **kwargs)
        with _handled_by(None):  # a scaler calls the optimiser
            return handle(self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Uncaptured":
        return self if instance is None else Uncaptured(self._function.__get__(instance, owner))


def uncaptured(function: Callable[..., None]) -> Callable[..., None]:
    """Makes `function` run as plain Python on every call of a captured step, as for logging.

    It may wait for the GPU and keep its arguments. It must return None, and change no Python value
    that the rest of the step reads.
    """
    return Uncaptured(function)


def eager_methods(owner: object) -> tuple[str, ...]:
    if isinstance(owner, GradScaler):
        return "unscale_", "step", "update"
    return ("step",) if isinstance(owner, Optimizer | LRScheduler) else ()


@contextmanager
def intercepted(owners: Sequence[Any], handle: Handler) -> Iterator[None]:
    """Sends the owners' eager methods, and all `uncaptured` functions, to `handle`."""
    with ExitStack() as undo:
        for owner in owners:
            own = vars(owner)
            for name in eager_methods(owner):
                if name in own:  # a scheduler wraps its optimiser's step
                    undo.callback(own.__setitem__, name, own[name])
                else:
                    undo.callback(own.pop, name)
                own[name] = Uncaptured(getattr(owner, name))
        with _handled_by(handle):
            yield


def is_intercepting() -> bool:
    return _handler.get() is not None


@contextmanager
def _handled_by(handle: Handler | None) -> Iterator[None]:
    before = _handler.set(handle)
    try:
        yield
    finally:
        _handler.reset(before)
