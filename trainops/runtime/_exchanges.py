"""Lets a replay keep collectives out of its CUDA graphs, so that each rank records by itself."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

# Takes the arguments of `exchange`, in its place.
Handler = Callable[[Callable[..., Any], ProcessGroup, tuple[Tensor, ...]], None]
_thread = threading.local()


def exchange(collective: Callable[..., Any], group: ProcessGroup, *tensors: Tensor) -> None:
    """Calls `collective(*tensors, group=group)`, which writes to the first of them."""
    if torch.compiler.is_compiling() or not is_handed_over():
        collective(*tensors, group=group)
    else:
        _thread.handler(collective, group, tensors)


def set_handler(handler: Handler | None) -> None:
    _thread.handler = handler


def is_handed_over() -> bool:
    return getattr(_thread, "handler", None) is not None


def can_read(result: Tensor) -> bool:
    """Whether the host has an exchange's result, without waiting."""
    return not (result.is_cuda or is_handed_over())
