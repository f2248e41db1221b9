"""Softmax cross-entropy for each row, with the options of the training loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._errors import PluginError
from ._gpu import Launch
from ._plugin import C_TYPES, FLOATS, Plugin, Tensor


@dataclass(eq=False)
class CrossEntropy(Plugin):
    """Inputs: logits (..., classes) and labels (...). Output: the fp32 loss (...).

    An ignored label gives 0. A label out of range gives NaN, since a kernel cannot raise.
    """

    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    name = "TrainopsCrossEntropy"
    input_types = (FLOATS, ("INT64", "INT32"))

    def __post_init__(self) -> None:
        if not -(2**31) <= self.ignore_index < 2**31:
            raise PluginError(f"ignore_index must fit in 32 bits, unlike {self.ignore_index}.")
        if not 0 <= self.label_smoothing <= 1:
            raise PluginError(f"label_smoothing must be in [0, 1], not {self.label_smoothing}.")
        if not self.z_loss >= 0:
            raise PluginError(f"z_loss must not be negative, but is {self.z_loss}.")

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return ["FLOAT"]

    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return [inputs[1]]

    def launches(self, inputs: list[Tensor], outputs: list[Tensor], workspace: int) -> list[Launch]:
        logits, labels = inputs
        if not logits.shape or logits.shape[:-1] != labels.shape:
            raise PluginError(
                "logits must be (..., classes) and labels (...), "
                f"but they are {logits.shape} and {labels.shape}."
            )
        kernel = f"cross_entropy<{C_TYPES[logits.type]}, {C_TYPES[labels.type]}>"
        pointers = outputs[0].pointer, logits.pointer, labels.pointer
        options = self.ignore_index, self.label_smoothing, self.z_loss
        arguments = *pointers, logits.shape[-1], *options
        return [Launch("cross_entropy.cu", kernel, labels.size, arguments)] if labels.size else []
