"""The extension's ops, without the dispatcher's Python."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...runtime import _torch_private as private


@functools.cache
def native_op(name: str) -> Callable[..., Any]:
    return private.bare_op(getattr(torch.ops._trainops_batchnorm, name).default)
