"""Finds the sizes at which a model runs other code, by running it on shapes alone."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ..load._inputs import Tensors
from ..load._torch_model import run_model

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def other_paths(
    module: nn.Module, inputs_at: Callable[[int], Tensors], sizes: list[int]
) -> list[int]:
    """One size for each path but that of the first of `sizes`. All is on the meta device.

    Where the last and largest takes another path, the size at which that begins stands in for it.
    """

    @cache
    def path(size: int) -> tuple[str, ...]:
        calls = _Calls()
        inputs = inputs_at(size)
        # A model that needs real values stops early. What it called until then still counts.
        with suppress(Exception), calls:
            run_model(module, inputs)
        return tuple(calls.names)

    *near, high = sizes
    found = {path(size): size for size in reversed(near)}
    if path(high) not in found:
        low = max(near)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if path(middle) in found else (low, middle)
        found[path(high)] = high
    return [size for size in found.values() if size != sizes[0]]


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        if self.names[-1] in _RECURRENT and args[0].ndim == 3:
            # On the meta device these loop in Python, so one step stands in for all.
            axis, x = 1 if args[-1] else 0, args[0]  # the last argument is batch_first
            output, *state = func(x.narrow(axis, 0, 1), *args[1:])
            return output.new_empty(*x.shape[:2], output.shape[2]), *state
        return func(*args, **(kwargs or {}))
