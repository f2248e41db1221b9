"""Tells within a fraction of a millisecond whether any of thousands of values has changed."""

import enum
import pathlib
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...runtime import _torch_private as private

_PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic),
)
_requires_grad = attrgetter("requires_grad")


def is_plain(value: object) -> bool:
    """Whether the value cannot change, and equal ones are as good as the same."""
    return isinstance(value, _PLAIN)


def token(value: Any) -> tuple[type, Any]:
    """With the type, since 1 == 1.0 == True."""
    return type(value), value if is_plain(value) else id(value)


class Snapshot:
    def __init__(self) -> None:
        self.sized: list[Collection[Any]] = []  # only their lengths count
        self.views: list[Iterable[Any]] = []  # their items count
        self.readers: list[Callable[[], Any]] = []  # their results count as items do
        self.probes: list[Callable[[], Any]] = []  # their results count by equality
        self.tensors: list[Tensor] = []
        self.leaves: list[Tensor] = []

    def take(self) -> None:
        self._measures, self._items = self._measure(), self._list()

    def holds(self) -> bool:
        if self._measure() != self._measures:
            return False
        items = self._list()
        return all(map(is_, items, self._items)) or all(
            now is then or token(now) == token(then)
            for now, then in zip(items, self._items, strict=True)
        )

    def _list(self) -> list[Any]:
        return [*chain.from_iterable(self.views), *(read() for read in self.readers)]

    def _measure(self) -> list[Any]:
        return [
            *map(len, self.sized),
            *map(Tensor.data_ptr, self.tensors),
            *map(_requires_grad, self.tensors),
            *map(private.tensor_hooks, self.leaves),
            *(probe() for probe in self.probes),
        ]
