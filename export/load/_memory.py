"""Refuses an input that would exhaust the machine's memory, before any of it is taken."""

import os
from contextlib import suppress
from typing import Any

import torch

from trainops.runtime._torch_private import TorchDispatchMode, schema_of

from ..core._errors import ExportError
from ._inputs import Tensors
from ._torch_model import Model, describe, inference_copy, run_model

_SURELY_FITS = 2**22  # values in the input
_BYTES_PER_VALUE = 8  # parity holds each activation twice in fp32


def check_memory(model: Model, inputs: Tensors) -> None:
    if sum(x.numel() for x in inputs.values()) < _SURELY_FITS or not hasattr(os, "sysconf"):
        return
    # A model that needs real values stops early. What was counted until then still holds.
    counter = _Counter()
    with suppress(Exception):
        shapes_only = inference_copy(model).to("meta")
        with counter:
            run_model(shapes_only, {name: x.to("meta") for name, x in inputs.items()})
    needed = counter.values * _BYTES_PER_VALUE
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ExportError(
            f"The input {describe(inputs)} needs about {needed / 1e9:,.0f} GB, and this machine "
            f"has {memory / 1e9:,.0f}. Use a smaller one, and --dynamic for axes that will grow."
        )


class _Counter(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, torch.Tensor) and not (op.is_view or schema_of(op).is_mutable):
            self.values += first.numel()
        return result
