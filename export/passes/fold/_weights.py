"""Reads and writes weights in float64, so that a weight folded twice is rounded once."""

import numpy as np
import onnx_ir as ir

from ...graph._marks import FOLDED_KEY, layer_name
from ...graph._nodes import add_initializer, attribute, op_type, optional_input, required_input
from ._affine import Inexact

_EXACT = "trainops.float64"


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value of a floating-point constant."""
    if value is None:
        return None
    if _EXACT in value.meta:
        return value.meta[_EXACT]
    if value.const_value is not None and value.const_value.dtype.is_floating_point():
        return value.const_value.numpy().astype(np.float64)
    producer = value.producer()  # constant folding leaves a tied weight behind its Transpose
    if producer and op_type(producer) == "Transpose" and required_input(producer).is_initializer():
        tied = constant(producer.inputs[0])
        return None if tied is None else tied.transpose(attribute(producer, "perm"))
    return None


def weight_of(node: ir.Node) -> np.ndarray:
    if (weight := constant(node.inputs[1])) is None:
        raise Inexact(f"{layer_name(node)} has no constant floating-point weight")
    return weight


def bias_of(node: ir.Node, channels: int) -> np.ndarray:
    if optional_input(node, 2) is None:
        return np.zeros(channels)
    if (bias := constant(node.inputs[2])) is None:
        raise Inexact(f"{layer_name(node)} has no constant bias")
    return bias


def rounded(exact: np.ndarray, layer: ir.Node) -> np.ndarray:
    """`exact` in the type of the layer's weight."""
    weight = required_input(layer, 1)
    dtype = weight.dtype or required_input(layer).dtype
    assert dtype is not None
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(exact).astype(dtype.numpy())
    if not np.isfinite(array).all():
        raise Inexact(
            f"the folded weights of {layer_name(layer)} would not be finite in {array.dtype}"
        )
    return array


def is_shared(value: ir.Value | None) -> bool:
    return value is not None and (
        len(value.uses()) > 1 or value.is_graph_output() or not value.is_initializer()
    )


def store(node: ir.Node, index: int, exact: np.ndarray, array: np.ndarray) -> None:
    """Gives the node its own input `index`. Other users of the old one are unchanged."""
    assert node.graph is not None
    value = optional_input(node, index)
    if value is None or is_shared(value):
        role = "weight" if index == 1 and node.op_type != "Add" else "bias"
        value = add_initializer(node.graph, f"{layer_name(node)}.{role}", array)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, value)
    else:
        value.const_value, value.shape = ir.tensor(array, name=value.name), ir.Shape(array.shape)
    value.meta[_EXACT] = exact


def forget_exact_values(model: ir.Model) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.meta.pop(_EXACT, None)


def note_folded(node: ir.Node, names: list[str]) -> None:
    earlier = node.metadata_props.get(FOLDED_KEY, "").splitlines()
    node.metadata_props[FOLDED_KEY] = "\n".join(dict.fromkeys(earlier + names))
