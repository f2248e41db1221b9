"""Puts parity probes into a graph, and reads what they measure."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trt_plugins._probe import ParityProbe

from ...graph._nodes import append_after
from ._nodes import FLOATS, plugin_node


def reference_name(value: str) -> str:
    return f"{value}.reference"


def figures_name(value: str) -> str:
    return f"{value}.figures"


def insert_probes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Probes the named values, each with a new input and a new output of the graph.

    Returns those that it probed: the floating-point ones that may have the given shape.
    """
    values = {value.name or "": value for node in model.graph for value in node.outputs}
    chosen = {
        name: value
        for name, value in values.items()
        if name in shapes and value.dtype in FLOATS and _may_have(value, shapes[name])
    }
    for name, value in chosen.items():
        reference = ir.val(reference_name(name), ir.DataType.FLOAT, shapes[name])
        figures = ir.val(figures_name(name), ir.DataType.FLOAT, [3])
        outputs = ir.val(f"{name}.probed", value.dtype, value.shape), figures
        append_after(
            value, plugin_node(model, ParityProbe(), [value, reference], outputs, figures.name)
        )
        model.graph.inputs.append(reference)
        model.graph.outputs.append(figures)
    return list(chosen)


def largest_error(figures: Sequence[float], reference: np.ndarray) -> float:
    """Infinite if the tensor is not finite somewhere that its reference is."""
    largest, _, non_finite = figures
    expected = np.float32(reference.size - np.count_nonzero(np.isfinite(reference)))
    return math.inf if non_finite > expected else float(largest)


def _may_have(value: ir.Value, shape: Sequence[int]) -> bool:
    if value.shape is None:
        return True
    pairs = zip(value.shape, shape, strict=False)
    return len(value.shape) == len(shape) and all(a == b for a, b in pairs if isinstance(a, int))
