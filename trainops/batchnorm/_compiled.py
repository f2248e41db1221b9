"""The two passes as ops that the extension implements, which saves compiled steps host time.

They take an exchange handle, which holds only in this process: torch.export must not see them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _groups
from . import _ops
from ._nccl import exchange_handle

_SETTINGS = "Tensor? weight, Tensor? bias, float eps, bool silu, float slope, int exchange"
_library = torch.library.Library("_trainops_passes", "DEF")
_library.define(f"forward(Tensor x, Tensor? residual, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    f"backward(Tensor dy, Tensor x, Tensor? gate, Tensor moments, {_SETTINGS}, "
    "bool batch_statistics) -> Tensor[]"
)
torch.library.register_fake("_trainops_passes::forward", _ops.fake_forward, lib=_library)
torch.library.register_fake("_trainops_passes::backward", _ops.fake_backward, lib=_library)
torch.library.register_autograd(
    "_trainops_passes::forward",
    partial(_ops.differentiate, torch.ops._trainops_passes.backward.default),
    setup_context=_ops.save,
    lib=_library,
)


@torch.compiler.assume_constant_result
def handle_while_tracing(group_name: str | None, device: torch.device) -> int | None:
    group = _groups.by_name(group_name) if group_name else None
    return exchange_handle(group, torch.empty(0, device=device))


def batch_norm(x: Tensor, *arguments: Any, group_name: str | None) -> tuple[Tensor, Tensor]:
    """`trainops::batch_norm`, or under torch.compile its faster twin where that can run."""
    if is_compiling_to_run() and x.is_cuda:
        handle = handle_while_tracing(group_name, x.device)
        if handle is not None:
            return torch.ops._trainops_passes.forward.default(x, *arguments, handle)
    return _ops.batch_norm(x, *arguments, group_name)


def is_compiling_to_run() -> bool:
    # torch 2.11's is_exporting() is also true under torch.compile.
    return torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
