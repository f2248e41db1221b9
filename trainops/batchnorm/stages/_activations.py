"""Each activation, described once. The kernels, fusion and traced graphs all go by this table."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten
LINEAR, PRELU, SILU_CURVE, HARDSWISH, GELU, GELU_TANH, ELU, MISH = range(8)


class Activation(NamedTuple):
    """The last arguments of every stage."""

    curve: int = LINEAR  # an index into CURVES
    slope: float = 1.0  # of a linear one below zero, and ELU's alpha
    ceiling: float | None = None  # of a linear one
    comes_first: bool = False  # applies to x, before the layer
    slopes: Tensor | None = None  # PReLU's parameter

    def __str__(self) -> str:
        if self.curve != LINEAR:
            return CURVES[self.curve].name
        if self.slope:
            return "none" if self.slope == 1 else "leaky_relu"
        return "relu" if self.ceiling is None else "relu6"

    def is_identity(self) -> bool:
        return self.curve == LINEAR and self.slope == 1


class Curve(NamedTuple):
    name: str
    function: Callable[[Tensor, Activation], Tensor]  # in torch's standard ops
    backward: Callable[[Tensor, Tensor, Activation], Tensor]  # of the gradient and the input
    is_monotonic: bool = False  # so a max pool can pick its winners before it
    gradient_from_output: bool = False  # `backward` may be given the output as well
    has_parameter: bool = False


def _linear(z: Tensor, a: Activation) -> Tensor:
    if a.slope:
        return z if a.slope == 1 else F.leaky_relu(z, a.slope)
    return F.relu(z) if a.ceiling is None else F.hardtanh(z, 0.0, a.ceiling)


def _linear_backward(g: Tensor, z: Tensor, a: Activation) -> Tensor:
    g = torch.where(z <= 0, g * a.slope if a.slope else 0.0, g)
    return g if a.ceiling is None else g.masked_fill_(z >= a.ceiling, 0)


def _slopes(z: Tensor, a: Activation) -> Tensor:
    assert a.slopes is not None
    return a.slopes if a.slopes.dtype == z.dtype else a.slopes.to(z.dtype)


def _hardswish(z: Tensor, _: Activation) -> Tensor:
    # On a GPU, torch's sixth is a float32.
    return z * F.relu6(z + 3) / 6 if z.dtype == torch.float64 else F.hardswish(z)


def _prelu_backward(g: Tensor, z: Tensor, a: Activation) -> Tensor:
    return torch.where(z > 0, g, g * _slopes(z, a).view(-1, *[1] * (z.dim() - 2)))


# In the order of `Curve` in csrc/batchnorm/stages.h.
CURVES = (
    Curve("linear", _linear, _linear_backward, is_monotonic=True, gradient_from_output=True),
    Curve("prelu", lambda z, a: F.prelu(z, _slopes(z, a)), _prelu_backward, has_parameter=True),
    Curve("silu", lambda z, _: F.silu(z), lambda g, z, _: _aten.silu_backward(g, z)),
    Curve("hardswish", _hardswish, lambda g, z, _: _aten.hardswish_backward(g, z)),
    Curve("gelu", lambda z, _: F.gelu(z), lambda g, z, _: _aten.gelu_backward(g, z)),
    Curve(
        "gelu_tanh",
        lambda z, _: F.gelu(z, approximate="tanh"),
        lambda g, z, _: _aten.gelu_backward(g, z, approximate="tanh"),
    ),
    Curve(
        "elu",
        lambda z, a: F.elu(z, a.slope),
        lambda g, z, a: _aten.elu_backward(g, a.slope, 1, 1, False, z),
        is_monotonic=True,
    ),
    Curve("mish", lambda z, _: F.mish(z), lambda g, z, _: _aten.mish_backward(g, z)),
)

IDENTITY, RELU, RELU6 = Activation(), Activation(LINEAR, 0.0), Activation(LINEAR, 0.0, 6.0)
SILU = Activation(SILU_CURVE)
_BY_NAME = {None: IDENTITY, "relu": RELU, "relu6": RELU6} | {
    curve.name: Activation(index)
    for index, curve in enumerate(CURVES)
    if index != LINEAR and not curve.has_parameter
}


def parse_activation(name: str | None, negative_slope: float) -> Activation:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name != "leaky_relu":
        names = ", ".join(map(repr, filter(None, _BY_NAME)))
        raise ValueError(f"activation must be 'leaky_relu', {names} or None, not {name!r}.")
    if not negative_slope >= 0:  # backward takes the sign of the input from the output
        raise ValueError(f"negative_slope must be 0 or more, not {negative_slope}.")
    return Activation(LINEAR, float(negative_slope))


def activate(z: Tensor, activation: Activation) -> Tensor:
    return CURVES[activation.curve].function(z, activation)


def for_channels(activation: Activation, channels: int) -> Activation:
    """With a slope for each channel, as the stages need."""
    if activation.slopes is None:
        return activation
    return activation._replace(slopes=activation.slopes.expand(channels).contiguous())


def can_be_pooled(activation: Activation) -> bool:
    curve = CURVES[activation.curve]
    return curve.is_monotonic and curve.gradient_from_output


def choose_gate(y: Tensor, residual: Tensor | None, activation: Activation) -> Tensor | None:
    """What backward needs beside x to find the activation's derivative."""
    if residual is None or activation.is_identity() or activation.comes_first:
        return None
    return y if CURVES[activation.curve].gradient_from_output else residual
