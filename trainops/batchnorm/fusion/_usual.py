"""A short cut for the usual call: a layer that trains on the kernels, with no special option.

The host bounds a small batch, and between two convolutions Python runs from cold caches, so every
call counts. Whatever this does not know, before or after the layer, goes the general way.
"""

from functools import cached_property
from typing import Any

from torch import Tensor

from ...runtime import _torch_private as private
from ..paths import _debug
from ..paths._call import NO_UPDATE, Begun, Call
from ..paths._labels import label_of
from ..paths._native import NO_CONVOLUTION, NO_OTHER_LAYER, NativeBegun
from ..paths._nccl import exchange_handle, labelled, native_op
from ..stages._activations import IDENTITY, LINEAR, WITHOUT_OPTIONS, Activation
from ._after import Normalised, becomes
from ._permits import permit_for
from ._placeholder import Permit, Placeholder
from ._spellings import ADDS, ADDS_IN_PLACE, as_activation


def run_usual(
    layer: Any, x: Tensor, residual: Any, activation: Activation, may_wait: bool
) -> Tensor | None:
    """What `run_fused` gives, or None, and then nothing has happened.

    The residual is a tensor that fits x, or a placeholder that has no other use.
    """
    shape, parameters = x.shape, private.own_parameters(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if (
        not (x.is_cuda and layer.training and layer.track_running_stats and x.is_floating_point())
        or (layer.use_global_stats or layer.fix_gamma or layer._was_folded or layer._team)
        or (len(shape) < 2 or shape[1] != layer.num_features or shape[1] == x.numel())
        or (weight is None or bias is None or activation.slopes is not None)
        or (_debug.enabled or private.is_transformed() or private.is_in_backward())
        or (handle := exchange_handle(layer._group.resolve() if layer.sync else None, x)) is None
    ):
        return None
    handle = handle and labelled(handle, label_of(layer))
    settings = *layer._running(), weight, bias, layer.eps
    if type(residual) is Placeholder:
        other = residual._work
        if activation.curve != LINEAR or type(other) is not Usual or not other.can_join(x):
            return None
        return native_op("sync_bn_plus_layer")(x, *settings, *activation, handle, *other.addend())
    permit = permit_for(layer, x) if may_wait and activation is IDENTITY else None
    if permit is None:
        return native_op("sync_bn")(x, residual, *settings, *activation, True, handle)
    if foreseen := WITHOUT_OPTIONS.get(layer._fusion):
        output, moments = native_op("sync_bn_and_moments")(x, *settings, *foreseen, handle)
    else:
        moments, output = native_op("begin")(x, *NO_CONVOLUTION, *settings, *IDENTITY, handle)
    work = Usual(permit, [x, weight, bias], shape, layer, layer.eps, moments)
    work._foreseen, work._output = foreseen, output
    return Placeholder.of(work)


class Usual(Normalised):
    """`bn(x)` or `bn(x) + residual`. Its inputs are x, the weight, the bias and the residual."""

    _foreseen: Activation | None = None  # what conversion saw after the layer
    _output: Tensor | None = None  # through that activation, until it is taken

    def __init__(
        self,
        permit: Permit,
        inputs: list[Tensor],
        shape: Any,
        layer: Any,
        eps: float,
        moments: Tensor,
    ) -> None:
        self.permit, self.inputs, self.shape, self.dtype = permit, inputs, shape, inputs[0].dtype
        self._layer, self._eps, self._moments = layer, eps, moments
        self._marks = private.marks(inputs)

    @cached_property
    def begun(self) -> Begun:  # type: ignore[override]
        x, weight, bias = self.inputs[:3]
        call = Call(self._layer, x, None, weight, bias, IDENTITY, True, None, NO_UPDATE)
        call.eps = self._eps
        return NativeBegun(call, self._moments)

    def take(self, own: Placeholder, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        if own is not args[0]:
            return super().take(own, function, args, kwargs)
        if (found := as_activation(function, args[1:], kwargs)) and found[0].slopes is None:
            if self._output is not None and found[0] == self._foreseen:
                y, self._output = self._output, None
            elif self._residual is not None:
                self.check()
                x, weight, bias, residual = self.inputs
                settings = weight, bias, self._eps, *found[0], None
                y = native_op("finish")(
                    x, self._moments, None, *settings, residual, *NO_OTHER_LAYER
                )
            else:
                return super().take(own, function, args, kwargs)
            return own._settle(y) if found[1] else y
        if len(args) == 2 and not kwargs and self._can_wait_with(function, args[1]):
            self.check()
            inputs = [*self.inputs, args[1]]
            total = Usual(self.permit, inputs, self.shape, self._layer, self._eps, self._moments)
            total._residual = args[1]
            return becomes(own if function in ADDS_IN_PLACE else None, total)
        return super().take(own, function, args, kwargs)

    def can_join(self, x: Tensor) -> bool:
        """Whether the kernels of a layer whose input is x can add this to its output."""
        return self.is_bare() and x.requires_grad and self._is_alike(x)

    def addend(self) -> tuple[Any, ...]:
        self.check()
        x, weight, bias = self.inputs
        return x, self._moments, weight, bias, self._eps

    def _can_wait_with(self, function: Any, other: Any) -> bool:
        return (
            (function in ADDS_IN_PLACE or function in ADDS)
            and self._residual is None
            and "+" in (self._layer._fusion or "")
            and type(other) is Tensor
            and self._moments.requires_grad
            and self._is_alike(other)
        )
