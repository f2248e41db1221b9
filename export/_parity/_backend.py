"""What `verify` needs from a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from .._errors import ExportError
from .._report import Comparison, TensorSpec

if TYPE_CHECKING:  # building an engine needs no torch
    from .._inputs import Tensors
    from .._torch_model import Model

Arrays = Mapping[str, np.ndarray]


class CannotRunHere(ExportError):
    """The artifact is sound, but this machine cannot execute it."""


@dataclass(kw_only=True)
class Backend(ABC):
    """An artifact, loaded and ready to run."""

    inputs: list[TensorSpec]
    outputs: list[str]
    precision: str  # the coarsest arithmetic in use: fp32, tf32, fp16 or bf16
    graph: ir.Model | None = None  # its marks name the layers to compare
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # limits of named axes
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Outputs by name. Floating-point feeds arrive as float32, whatever the artifact takes."""

    @abstractmethod
    def layer_errors(self, feeds: Arrays, references: Arrays) -> dict[str, float]:
        """For values of `graph` by name: the largest absolute difference from the reference.

        Infinite where the value has another shape, or is not finite where the reference is.
        """

    def replay(self, model: "Model", batch: "Tensors", tolerance: float | None) -> list[Comparison]:
        """Layers that the backend checks on its own. Any that fails, fails the report."""
        return []


def tensor_specs(values: Iterable[ir.Value]) -> list[TensorSpec]:
    return [
        TensorSpec(
            value.name or "",
            value.dtype.numpy().name if value.dtype else "unknown",
            [
                size if isinstance(size, int) else size.value or f"{value.name}_{axis}"
                for axis, size in enumerate(value.shape or ())
            ],
        )
        for value in values
    ]


def precision_of(model: ir.Model) -> str:
    """The coarsest floating-point type that a node computes or reads."""
    types = {
        value.dtype
        for node in model.graph.all_nodes()
        for value in (*node.inputs, *node.outputs)
        if value is not None
    }
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types else "fp32"
