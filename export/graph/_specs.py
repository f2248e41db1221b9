"""The interface and the precision of a graph."""

from collections.abc import Iterable

import onnx_ir as ir

from ..report import TensorSpec
from ._nodes import attribute, op_type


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
    # A file need not state the types of its inner values.
    types |= {attribute(node, "to") for node in model.graph.all_nodes() if op_type(node) == "Cast"}
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types else "fp32"


def input_specs(model: ir.Model) -> list[TensorSpec]:
    """Old files also list their weights as inputs."""
    return tensor_specs(value for value in model.graph.inputs if not value.is_initializer())


def quantised_as(model: ir.Model) -> str:
    """ "int8" or "fp8" if activations pass through QuantizeLinear, or else empty."""
    for node in model.graph:
        if op_type(node) == "QuantizeLinear":
            types = (value.dtype for value in (*node.inputs[2:], *node.outputs) if value)
            return "fp8" if any(t is not None and t.is_floating_point() for t in types) else "int8"
    return ""
