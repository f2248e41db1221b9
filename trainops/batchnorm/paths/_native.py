"""Calls into the extension, which exchanges over NCCL and leaves C++ autograd nodes."""

from typing import Any

from torch import Tensor

from ..stages._activations import IDENTITY, Activation, for_channels
from ..stages._pool import Pool, max_pool
from ..stages._settings import is_untraced
from ._call import Begun, Call
from ._nccl import exchange_handle, native_op

_NO_OTHER_LAYER = None, None, None, 0.0


def handle_for(call: Call) -> int | None:
    """The exchange handle, if nothing traces the call and the extension can run it."""
    return exchange_handle(call.group, call.x) if is_untraced(call.x) else None


def run(call: Call, handle: int) -> Tensor:
    activation = for_channels(call.activation, call.layer.num_features)
    settings = call.weight, call.bias, call.eps, *activation
    return native_op("sync_bn")(call.x, call.residual, *call.running, *settings, True, handle, None)


class NativeBegun(Begun):
    def __init__(self, call: Call, handle: int) -> None:
        self.call, self._affine = call, (call.weight, call.bias, call.eps)
        self.can_be_added = call.convolution is None and call.first is None
        convolution, first = call.convolution or (None, None), call.first or IDENTITY
        self.moments, self._kept = native_op("begin")(
            call.x, *convolution, *call.running, *self._affine, *first, handle
        )

    def finish(self, residual: Any, activation: Activation, pool: Pool | None) -> Tensor:
        call = self.call
        activation = call.first or for_channels(activation, call.layer.num_features)
        fused = pool if pool and self.can_be_added and pool.fits_kernels(call.x) else None
        addend = residual, *_NO_OTHER_LAYER
        if type(residual) is NativeBegun:
            addend = residual.call.x, residual.moments, *residual._affine  # type: ignore[assignment]
        y = native_op("finish")(
            call.x, self.moments, self._kept, *self._affine, *activation, fused, *addend
        )
        return y if fused is pool else max_pool(y, pool)
