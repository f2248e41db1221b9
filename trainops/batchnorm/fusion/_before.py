"""What comes before a layer, put off for it to take up: a 1x1 convolution, or an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..paths import _choice
from ..paths._call import Call
from ..stages._activations import Activation, activate
from ..stages._fold import Convolution
from . import _folding
from ._placeholder import Permit, Placeholder, Work
from ._spellings import as_activation, as_pointwise


class Source(Work):
    """Work that a layer can do itself."""

    def join(self, call: Call) -> bool:
        """Makes it part of `call`, whose x is its input, if the call's path can do that."""
        return False


class Input(Work):
    """A convolution's input, here to learn which weight and stride the module calls torch with."""

    def __init__(self, permit: Permit, x: Tensor, is_forced: bool) -> None:
        super().__init__(permit, [x], x.shape, x.dtype)
        self._is_forced = is_forced

    def compute(self) -> Tensor:
        return self.inputs[0]

    def take(self, own: Placeholder, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        x, found = self.inputs[0], as_pointwise(function, args[1:], kwargs)
        if found is None or own is not args[0] or not _are_plain(*found[:2]):
            return None
        weight, bias, stride = found
        if weight.shape[1:] != (x.shape[1], 1, 1) or (
            bias is not None and bias.shape != weight.shape[:1]
        ):
            return None
        device = x.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        dtypes = {
            autocast if autocast and t.dtype != torch.float64 else t.dtype
            for t in (x, weight, bias)
            if t is not None
        }
        if len(dtypes) > 1 or not x.is_floating_point():  # torch's own error says it best
            return None
        options = stride, dtypes.pop(), autocast, self._is_forced
        return Placeholder.of(Convolved(self.permit, x, Convolution(weight, bias), *options))


class Convolved(Source):
    def __init__(
        self,
        permit: Permit,
        x: Tensor,
        convolution: Convolution,
        stride: int,
        dtype: torch.dtype,
        autocast: torch.dtype | None,
        is_forced: bool,
    ) -> None:
        shape = x.shape[0], convolution.weight.shape[0], *_folding.output_size(x, stride)
        super().__init__(permit, [t for t in (x, *convolution) if t is not None], shape, dtype)
        self._convolution, self._stride = convolution, stride
        self._autocast, self._is_forced = autocast, is_forced

    def compute(self) -> Tensor:
        self.check()
        x = self.inputs[0]
        with torch.autocast(x.device.type, self._autocast, self._autocast is not None):
            return F.conv2d(x, *self._convolution, self._stride)

    def join(self, call: Call) -> bool:
        x = call.x
        if _choice.is_native(call):
            joins = _folding.kernels_take(x, self.dtype, self.shape[1])
        else:  # the plain stages are right, and slower than torch's convolution
            joins = self._is_forced and call.batch_statistics
        if joins:
            self.check()
            x = x if self._stride == 1 else _folding.Subsample.apply(x, self._stride)
            call.x = x if x.dtype == self.dtype else x.to(self.dtype)
            call.convolution = self._convolution
        return joins


class Output(Work):
    """The fresh result of a convolution or linear layer, here to catch the activation after it."""

    def __init__(self, permit: Permit, x: Tensor) -> None:
        super().__init__(permit, [x], x.shape, x.dtype)

    def compute(self) -> Tensor:
        return self.inputs[0]

    def take(self, own: Placeholder, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        found = as_activation(function, args[1:], kwargs) if own is args[0] else None
        if found is None or found[0].slopes is not None:
            return None
        activated = Activated(self.permit, self.inputs[0], found[0])
        if not found[1]:
            return Placeholder.of(activated)
        own._work = activated
        return own


class Activated(Source):
    def __init__(self, permit: Permit, x: Tensor, activation: Activation) -> None:
        super().__init__(permit, [x], x.shape, x.dtype)
        self._activation = activation

    def compute(self) -> Tensor:
        self.check()
        y = activate(self.inputs[0], self._activation)
        return y.clone() if y is self.inputs[0] else y

    def join(self, call: Call) -> bool:
        joins = _choice.is_native(call) and call.activation.is_identity()
        if joins:
            self.check()
            call.first = self._activation._replace(comes_first=True)
        return joins


def _are_plain(*tensors: Any) -> bool:
    return all(
        t is None or (type(t) in (Tensor, torch.nn.Parameter) and not t.is_inference())
        for t in tensors
    )
