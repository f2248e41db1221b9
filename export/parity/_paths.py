"""Finds the sizes at which a model runs other code, by running it on shapes alone."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

from ..capture._assumptions import OneStep
from ..load._inputs import Tensors
from ..load._torch_model import run_model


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


class _Calls(OneStep):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        return super().__torch_function__(func, types, args, kwargs)
