"""The activations that the stages can apply."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """SiLU, or else a slope below zero: 0 is ReLU and 1 is no activation."""

    silu: bool
    slope: float

    def __str__(self) -> str:
        return "silu" if self.silu else {0: "relu", 1: "none"}.get(self.slope, "leaky_relu")  # type: ignore[call-overload]


IDENTITY, RELU, SILU = Activation(False, 1.0), Activation(False, 0.0), Activation(True, 1.0)


def parse_activation(name: str | None, negative_slope: float) -> Activation:
    if name is None:
        return IDENTITY
    if name == "relu":
        return RELU
    if name == "silu":
        return SILU
    if name != "leaky_relu":
        raise ValueError(f"activation must be 'relu', 'leaky_relu', 'silu' or None, not {name!r}.")
    if not negative_slope >= 0:  # backward takes the sign of the input from the output
        raise ValueError(f"negative_slope must be 0 or more, not {negative_slope}.")
    return Activation(False, float(negative_slope))


def activate(z: Tensor, silu: bool, slope: float) -> Tensor:
    if silu:
        return F.silu(z)
    if slope == 1:
        return z
    return F.relu(z) if slope == 0 else F.leaky_relu(z, slope)
