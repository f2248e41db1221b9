"""activation((x - mean) / sqrt(variance + epsilon) * weight + bias + residual), in fp32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._errors import PluginError
from ._gpu import THREADS, Launch
from ._plugin import C_TYPES, FLOATS, Plugin, Tensor

IDENTITY, RELU, LEAKY_RELU, SILU = range(4)  # stored in files: only ever add to them
_ACTIVATIONS = "Identity", "Relu", "LeakyRelu", "Silu"


@dataclass(eq=False)
class BatchNorm(Plugin):
    """Inputs: x (N, C, ...); weight, bias, mean and variance (C); optionally a residual like x.

    The statistics are inputs rather than fields, so that TensorRT owns their memory.
    """

    epsilon: float = 1e-5
    activation: int = IDENTITY
    slope: float = 0.01  # of LEAKY_RELU

    name = "TrainopsBatchNorm"
    input_types = (FLOATS, *[("FLOAT",)] * 4, FLOATS)
    optional_inputs = 1

    def __post_init__(self) -> None:
        if self.activation not in range(len(_ACTIVATIONS)):
            raise PluginError(f"activation {self.activation} is no index into {_ACTIVATIONS}.")
        if not self.epsilon >= 0:
            raise PluginError(f"epsilon must not be negative, but is {self.epsilon}.")

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return [inputs[0]]

    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return [inputs[0]]

    def launches(self, inputs: list[Tensor], outputs: list[Tensor], workspace: int) -> list[Launch]:
        x, statistics, residual, y = inputs[0], inputs[1:5], inputs[5:], outputs[0]
        if len(x.shape) < 2 or any(vector.shape != x.shape[1:2] for vector in statistics):
            raise PluginError(
                f"x must be (N, C, ...) and each statistic (C), but x is {x.shape} "
                f"and they are {[vector.shape for vector in statistics]}."
            )
        if any((other.type, other.shape) != (x.type, x.shape) for other in residual):
            raise PluginError(f"the residual must be {x.type} {x.shape}, like x.")
        if not x.size:
            return []

        channels, plane = x.shape[1], math.prod(x.shape[2:])
        element_bytes = 4 if x.type == "FLOAT" else 2
        alignment = math.gcd(16, *(tensor.pointer for tensor in (x, y, *residual)))
        width = math.gcd(x.size, alignment // element_bytes)
        # A row is the fewest whole samples that are also whole vectors.
        row = math.lcm(channels * plane, width)
        rows = x.size // row
        rows_per_thread = 4 if rows >= 8 else min(rows, 2)  # 4 at batch 1 costs half as much again
        threads = math.ceil(rows / rows_per_thread) * (row // width)
        template = C_TYPES[x.type], width, rows_per_thread, _ACTIVATIONS[self.activation]
        kernel = "batch_norm<{}, {}, {}, {}, {}>".format(*template, len(residual))
        pointers = [tensor.pointer for tensor in (y, x, *(residual or [x]), *statistics)]
        arguments = *pointers, rows, row, channels, plane, self.epsilon, self.slope
        return [Launch("batch_norm.cu", kernel, math.ceil(threads / THREADS), arguments)]
