"""Calls into the extension, which exchanges over NCCL and leaves C++ autograd nodes."""

from typing import Any

import torch
from torch import Tensor

from ..stages._activations import IDENTITY, Activation, for_channels
from ..stages._pool import Pool, max_pool
from ..stages._settings import is_untraced
from . import _differentiable
from ._call import Begun, Call
from ._compiled import SETTINGS, Arguments
from ._labels import label_of
from ._nccl import exchange_handle, group_of, labelled, native_op

NO_CONVOLUTION = None, None
NO_OTHER_LAYER = None, None, None, 0.0


def handle_for(call: Call) -> int | None:
    """The exchange handle, if nothing traces the call and the extension can run it."""
    if not is_untraced(call.x):
        return None
    handle = exchange_handle(call.group, call.x)
    if call.mask is not None:
        return None
    return handle and labelled(handle, label_of(call.layer))


def run(call: Call, handle: int) -> Tensor:
    activation = for_channels(call.activation, call.layer.num_features)
    settings = call.weight, call.bias, call.eps, *activation
    return native_op("sync_bn")(call.x, call.residual, *call.running, *settings, True, handle)


def begin(call: Call, handle: int) -> Begun:
    convolution, first = call.convolution or NO_CONVOLUTION, call.first or IDENTITY
    settings = call.weight, call.bias, call.eps, *first
    found = native_op("begin")(call.x, *convolution, *call.running, *settings, handle)
    return NativeBegun(call, *found)


class NativeBegun(Begun):
    def __init__(self, call: Call, moments: Tensor, kept: Tensor | None = None) -> None:
        self.call, self.moments, self._kept = call, moments, kept
        self._affine = call.weight, call.bias, call.eps
        self.can_be_added = call.convolution is None and call.first is None

    def finish(self, residual: Any, activation: Activation, pool: Pool | None) -> Tensor:
        call = self.call
        activation = call.first or for_channels(activation, call.layer.num_features)
        fused = pool if pool and self.can_be_added and pool.fits_kernels(call.x) else None
        addend = residual, *NO_OTHER_LAYER
        if type(residual) is NativeBegun:
            addend = residual.call.x, residual.moments, *residual._affine  # type: ignore[assignment]
        y = native_op("finish")(
            call.x, self.moments, self._kept, *self._affine, *activation, fused, *addend
        )
        return y if fused is pool else max_pool(y, pool)


# What the nodes call from their first backward under `create_graph` on.
_library = torch.library.Library("_trainops_passes", "FRAGMENT")
for _name in "output_gradients", "statistics_gradients":
    _library.define(
        f"{_name}(Tensor upstream, Tensor moments, Tensor x, Tensor? residual, {SETTINGS}) "
        "-> Tensor?[]"
    )


@torch.library.impl(_library, "output_gradients", "CompositeImplicitAutograd")
def _(dy: Tensor, moments: Tensor, *arguments: Any) -> list[Tensor | None]:
    a = Arguments(*arguments, 0)  # type: ignore[call-arg,arg-type]
    options = a.residual, moments, a.eps, a.activation(), Pool(*a.window) if a.window else None
    return _differentiable.output_gradients(dy, _inputs(a), None, *options)


@torch.library.impl(_library, "statistics_gradients", "CompositeImplicitAutograd")
def _(dmoments: Tensor, _: Tensor, *arguments: Any) -> list[Tensor | None]:
    a = Arguments(*arguments, 0)  # type: ignore[call-arg,arg-type]
    options = None, a.activation(), group_of(a.exchange)
    return _differentiable.statistics_gradients(dmoments, _inputs(a), *options)


def _inputs(a: Arguments) -> tuple[Any, ...]:
    return a.x, a.weight, a.bias, a.convolution_weight, a.convolution_bias
