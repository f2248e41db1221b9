"""A call's arguments: what makes two calls alike, and the copies that a graph reads."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._torch_private import pytree
from ._snapshot import is_plain, token


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.tensors: list[Tensor] = []  # each once, however often it is passed
        self.objects: list[Any] = []  # to be watched
        self._places: dict[int, int] = {}
        self.tokens = tuple(map(self._token, self._leaves))
        self.signature = self._structure, self.tokens

    def _token(self, leaf: Any) -> tuple[Any, ...]:
        if not is_input(leaf):
            self.objects += [] if is_plain(leaf) else [leaf]
            return token(leaf)
        place = self._places.setdefault(id(leaf), len(self.tensors))
        self.tensors[place : place + 1] = [leaf]
        return Tensor, place, leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad

    def names(self, function: Callable[..., Any]) -> list[str]:
        """One for each token, such as "batch['image']"."""
        parameters: list[str] = []
        with suppress(TypeError, ValueError):
            parameters += inspect.signature(function).parameters
        names = []
        paths: Any = pytree.tree_flatten_with_path((self.args, self.kwargs))[0]
        for (_, first, *rest), _ in paths:
            index = getattr(first, "idx", None)
            name = first.key if index is None else next(iter(parameters[index:]), str(index))
            names.append(f"{name}{pytree.keystr(tuple(rest))}")
        return names

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """With `tensors` in place of its own."""
        leaves = [tensors[self._places[id(x)]] if is_input(x) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return function(*args, **kwargs)


def is_input(value: Any) -> bool:
    """Parameters are read where they lie, and subclasses may carry more than their values."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


class Staged:
    """Copies of a call's tensors on the GPU."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = [tensor.to(device, copy=True) for tensor in tensors]
        self._versions = list(map(private.version, self.tensors))
        self._changed: list[int] = []

    def note_changes(self) -> None:
        versions = zip(self._versions, map(private.version, self.tensors), strict=True)
        self._changed = [index for index, (then, now) in enumerate(versions) if then != now]

    def load(self, tensors: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for own, given in zip(self.tensors, tensors, strict=True):
                own.copy_(given if given.is_cuda else _upload(given, own.device))

    def write_back(self, tensors: Sequence[Tensor]) -> None:
        """What the step changed in place. Of a tensor on the CPU it had only a copy."""
        for index in self._changed:
            if tensors[index].is_cuda:
                tensors[index].copy_(self.tensors[index])


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The caller may reuse its memory at once. The host waits for the copy, not the last step."""
    with torch.cuda.stream(_upload_stream(device)):
        uploaded = tensor.to(device)
    uploaded.record_stream(torch.cuda.current_stream(device))
    return uploaded


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
