"""Passes a tensor through, and measures how far it is from a reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._errors import PluginError
from ._gpu import THREADS, Launch
from ._plugin import C_TYPES, FLOATS, Plugin, Tensor

_MOST_BLOCKS = 1024


@dataclass(eq=False)
class ParityProbe(Plugin):
    """Inputs: x, and an fp32 reference of its shape. Outputs: x, and three fp32 figures.

    They are the largest absolute error, the relative L2 error, and the count of places where
    either side is not finite. Those places stay out of the two errors.
    """

    name = "TrainopsParityProbe"
    input_types = (FLOATS, ("FLOAT",))
    workspace_bytes = _MOST_BLOCKS * 32  # sizeof(Errors)

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return [inputs[0], "FLOAT"]

    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return [inputs[0], [3]]

    def launches(self, inputs: list[Tensor], outputs: list[Tensor], workspace: int) -> list[Launch]:
        (x, reference), (y, figures) = inputs, outputs
        if x.shape != reference.shape:
            raise PluginError(f"the tensor is {x.shape}, but its reference is {reference.shape}.")
        blocks = min(math.ceil(x.size / THREADS) or 1, _MOST_BLOCKS)
        arguments = workspace, y.pointer, x.pointer, reference.pointer, x.size
        return [
            Launch("probe.cu", f"compare<{C_TYPES[x.type]}>", blocks, arguments),
            Launch("probe.cu", "summarise", 1, (figures.pointer, workspace, blocks)),
        ]
