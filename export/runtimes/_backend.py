"""What `verify` needs from a runtime."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..load._inputs import Tensors
from ..load._torch_model import Model
from ..report import Comparison, TensorSpec

Arrays = Mapping[str, np.ndarray]
LimitFor = Callable[[str, int], float]  # the tolerance for a precision and a number of values


class CannotRunHere(ExportError):
    """The artifact is sound, but this machine cannot execute it."""


@dataclass(kw_only=True)
class Backend(ABC):
    """An artifact, loaded and ready to run."""

    inputs: list[TensorSpec]
    outputs: list[str]
    precision: str  # the coarsest arithmetic in use: fp32, tf32, fp16 or bf16
    quantised: str = ""  # int8 or fp8, if it has Q/DQ nodes; `precision` is then that of the rest
    graph: ir.Model | None = None  # its marks name the layers to compare
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # limits of named axes
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Outputs by name. Floating-point feeds arrive as float32, whatever the artifact takes."""

    @abstractmethod
    def layer_results(self, feeds: Arrays, references: Arrays) -> Mapping[str, np.ndarray | float]:
        """For values of `graph`: the value, or its largest difference from the reference.

        That is infinite where the value has another shape, or is not finite where the reference is.
        """

    def in_gpu_arithmetic(self) -> "Backend | None":
        """The same artifact, run as a GPU would, where this backend computes more widely."""
        return None

    def with_defaults(self) -> "Backend | None":
        """The same artifact in its user's default session, where this one is set more strictly."""
        return None

    def replay(self, model: Model, batch: Tensors, limit_for: LimitFor) -> list[Comparison]:
        """Layers that the backend checks on its own. Any that fails, fails the report."""
        return []


def largest_difference(actual: np.ndarray, reference: np.ndarray) -> float:
    """Infinite for another shape, a NaN, or an infinity that the two do not share."""
    if actual.shape != reference.shape:
        return math.inf
    with np.errstate(invalid="ignore"):
        difference = np.abs(np.subtract(actual.astype(np.float64, copy=False), reference))
    largest = np.max(difference, where=actual != reference, initial=0)
    return math.inf if np.isnan(largest) else float(largest)
