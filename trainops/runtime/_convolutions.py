"""Lets a replay run a graph's convolutions in its own way while it records them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = F.conv1d, F.conv2d, F.conv3d
_thread = threading.local()


def convolve(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """torch's convolution of as many sides as the weight has."""
    function, runner = CONVOLUTIONS[weight.dim() - 3], getattr(_thread, "runner", None)
    return function(x, weight, *rest) if runner is None else runner(function, x, weight, *rest)


@contextmanager
def convolving_with(runner: Callable[..., Tensor]) -> Iterator[None]:
    _thread.runner = runner
    try:
        yield
    finally:
        _thread.runner = None
