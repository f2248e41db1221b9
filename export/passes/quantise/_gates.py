"""Gates, as in SiLU, hardswish and squeeze-and-excitation, and their integer form for a CPU.

ONNX Runtime has integer kernels for a sigmoid and a product, but none for a hard sigmoid. That is a
depthwise conv of one tap, whose Q clips. The same conv undoes a factor for each channel.
"""

import numpy as np
import onnx_ir as ir

from ...graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    remove,
    required_input,
    set_attributes,
    sole_reader,
)
from ._grid import storable
from ._insert import RoundedWeight, input_step, insert_bias, insert_weight

GATES = ("Sigmoid", "HardSigmoid")


def channels_of(value: ir.Value) -> int:
    """0 if the second axis has no fixed size."""
    size = value.shape[1] if value.shape is not None and len(value.shape) > 1 else 0
    return size if isinstance(size, int) else 0


def is_map(value: ir.Value) -> bool:
    return bool(channels_of(value)) and len(value.shape or ()) > 2


def gated_input(node: ir.Node) -> int | None:
    """Of a product with a gate, the index of the other operand."""
    if op_type(node) != "Mul":
        return None
    gates = [op_type(required_input(node, index).producer()) in GATES for index in (0, 1)]
    return gates.index(False) if sum(gates) == 1 else None


def own_gate(node: ir.Node) -> ir.Node | None:
    """The gate of x * gate(x)."""
    if (index := gated_input(node)) is None:
        return None
    gate = required_input(node, 1 - index).producer()
    return gate if gate and gate.inputs[0] is node.inputs[index] else None


def scaled_gate(node: ir.Node) -> ir.Node | None:
    """The gate that follows, if the node multiplies each channel of a map by a positive number."""
    gate = sole_reader(node.outputs[0]) if op_type(node) == "Mul" else None
    if op_type(gate) not in GATES or not is_map(x := required_input(node)):
        return None
    factors, shape = required_input(node, 1).const_value, [channels_of(x)]
    shape += [1] * (len(x.shape or ()) - 2)
    is_plain = factors is not None and factors.shape == shape and factors.numpy().min() > 0
    return gate if is_plain else None


def write_as_conv(node: ir.Node) -> None:
    """`node` is a hard sigmoid or the product before a gate, and already reads from a DQ."""
    x, graph = required_input(node), node.graph
    assert graph is not None
    gate, factors = node, np.ones(channels := channels_of(x))
    if node.op_type == "Mul":
        factors = required_input(node, 1).const_value.numpy().ravel()  # type: ignore[union-attr]
        gate = sole_reader(node.outputs[0]) or node  # or the Q before a sigmoid
    is_hard = gate.op_type == "HardSigmoid"
    slope, offset = (attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5))
    steps = storable(factors * (slope if is_hard else 1) / 127, np.float32)
    codes = np.full((channels, *[1] * (len(x.shape or ()) - 1)), 127, np.int8)
    if is_hard and gate is not node:
        gate.outputs[0].replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        remove(gate)
        node.outputs[0].name = gate.outputs[0].name
    node.op_type = "Conv"
    node.attributes.clear()
    node.resize_inputs(2)
    set_attributes(node, group=channels)
    insert_weight(node, RoundedWeight(codes, steps, 0, None))
    if is_hard:
        insert_bias(node, 2, np.full(channels, offset), input_step(node) * steps)
        y = node.outputs[0]
        ends = [add_initializer(graph, f"{y.name}.end", np.array(n, np.float32)) for n in (0, 1)]
        append_after(y, node_like(y, "Clip", [y, *ends]))
