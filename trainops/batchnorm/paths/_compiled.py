"""The two passes as ops that the extension implements, which saves compiled steps host time.

They take an exchange handle, which holds only in this process: torch.export must not see them.
"""

from functools import partial

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from . import _composed
from ._call import Call
from ._nccl import exchange_handle

_SETTINGS = "Tensor? weight, Tensor? bias, float eps, bool silu, float slope, int exchange"
_library = torch.library.Library("_trainops_passes", "DEF")
_library.define(f"forward(Tensor x, Tensor? residual, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    f"backward(Tensor dy, Tensor x, Tensor? gate, Tensor moments, {_SETTINGS}, "
    "bool batch_statistics) -> Tensor[]"
)
torch.library.register_fake("_trainops_passes::forward", _composed.fake_forward, lib=_library)
torch.library.register_fake("_trainops_passes::backward", _composed.fake_backward, lib=_library)
torch.library.register_autograd(
    "_trainops_passes::forward",
    partial(_composed.differentiate, torch.ops._trainops_passes.backward.default),
    setup_context=_composed.save,
    lib=_library,
)


@torch.compiler.assume_constant_result
def handle_while_tracing(group_name: str | None, device: torch.device) -> int | None:
    group = private.group_by_name(group_name) if group_name else None
    return exchange_handle(group, torch.empty(0, device=device))


def handle_for(call: Call) -> int | None:
    """The exchange handle, if torch.compile is tracing a call that the extension can run."""
    if is_compiling_to_run() and call.x.is_cuda:
        return handle_while_tracing(call.group_name(), call.x.device)
    return None


def run(call: Call, handle: int) -> Tensor:
    return _composed.run_op(torch.ops._trainops_passes.forward.default, call, handle)


def is_compiling_to_run() -> bool:
    return torch.compiler.is_dynamo_compiling() and not private.is_exporting()
