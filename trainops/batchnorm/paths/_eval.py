"""Normalisation without an exchange or an update. Traced graphs get torch's standard ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime._dtypes import wide
from ..stages._activations import Activation, activate, for_channels
from ..stages._pool import Pool, max_pool
from ..stages._settings import Settings, is_untraced
from ._call import Begun, Call
from ._nccl import exchange_handle, native_op


def run(call: Call) -> Tensor:
    return evaluate(call.x, call.residual, call.running[0], call.running[1], call.settings())


class EvalBegun(Begun):
    def __init__(self, call: Call) -> None:
        self.call = call

    def finish(self, residual: Any, activation: Activation, pool: Pool | None) -> Tensor:
        self.call.residual, self.call.activation = residual, activation
        return max_pool(run(self.call), pool)


def evaluate(
    x: Tensor, residual: Tensor | None, mean: Tensor | None, var: Tensor | None, settings: Settings
) -> Tensor:
    """With the given statistics, or without them with this batch's own."""
    if mean is not None and is_untraced(x) and (handle := exchange_handle(None, x)) is not None:
        activation = for_channels(settings.activation, x.shape[1])
        arguments = mean, var, None, None, *settings[:3], *activation
        return native_op("sync_bn")(x, residual, *arguments, False, handle)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _standard_ops(x, residual, mean, var, settings)
    # Like the kernels: one rounding, and the layout of x.
    y = _standard_ops(x.to(wide(x.dtype)), residual, mean, var, settings)
    return y if y.dtype == x.dtype and y.stride() == x.stride() else torch.empty_like(x).copy_(y)


def _standard_ops(
    x: Tensor, residual: Tensor | None, mean: Tensor | None, var: Tensor | None, settings: Settings
) -> Tensor:
    weight, bias, eps, activation = settings
    vectors = [mean, var, weight, bias]
    dtypes = {vector.dtype for vector in vectors if vector is not None}
    if dtypes != {x.dtype}:  # torch takes no other mixture
        vectors = [_as_dtype(vector, wide(x.dtype)) for vector in vectors]
    z = F.batch_norm(x, vectors[0], vectors[1], vectors[2], vectors[3], mean is None, 0.0, eps)
    return activate(z if residual is None else z + residual, activation)


def _as_dtype(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return vector if vector is None or vector.dtype == dtype else vector.to(dtype)
