"""Small questions and edits on an ONNX graph, shared by the passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

SHAPE_READERS = ("Shape", "Size")


def op_type(node: ir.Node | None) -> str:
    """Qualified outside the standard domain, so that a custom "Conv" is never taken for one."""
    if node is None:
        return ""
    return node.op_type if node.domain == "" else f"{node.domain}.{node.op_type}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    for converted in ir.convenience.convert_attributes(attributes):
        node.attributes[converted.name] = converted


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def required_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """The nodes that read the value's content, each with the input's index."""
    return [(node, index) for node, index in value.uses() if op_type(node) not in SHAPE_READERS]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that alone sees the value's content, if there is one in the same graph."""
    # Counting first spares a look at each reader of a value that has very many.
    if value.is_graph_output() or len(value.uses()) > 64:
        return None
    found = readers(value)
    return found[0][0] if len(found) == 1 and found[0][0].graph is value.graph else None


def padding(node: ir.Node, kernel: tuple[int, ...]) -> np.ndarray | None:
    """Rows (before, after) for a conv or pool. None if they depend on the input's size."""
    mode, ones = attribute(node, "auto_pad", "NOTSET"), [1] * len(kernel)
    if not mode.startswith("SAME"):
        return np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
    total = (np.array(kernel) - 1) * attribute(node, "dilations", ones)
    if (total * (np.array(attribute(node, "strides", ones)) - 1)).any():
        return None
    pads = np.stack([total // 2, total - total // 2])
    return pads if mode == "SAME_UPPER" else pads[::-1]


def add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    unique = name
    while unique in graph.initializers:
        unique += f".{len(graph.initializers)}"
    value = ir.val(unique, const_value=ir.tensor(array, name=unique))
    value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
    graph.register_initializer(value)
    return value


def node_like(
    like: ir.Value,
    op: str,
    inputs: Sequence[ir.Value],
    attributes: Mapping[str, Any] | None = None,
    dtype: ir.DataType | None = None,
) -> ir.Node:
    """A new node whose output has the shape and type of `like`, and a name derived from it."""
    output = ir.val(f"{like.name}.{op.lower()}", dtype or like.dtype, like.shape)
    return ir.node(op, inputs, attributes, outputs=[output], name=output.name)


def append_after(value: ir.Value, node: ir.Node) -> None:
    """Inserts `node`, which reads `value`. Its output takes over the value's name and readers."""
    producer, result = value.producer(), node.outputs[0]
    assert producer is not None and producer.graph is not None
    producer.graph.insert_after(producer, node)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(0, value)
    value.name, result.name = result.name, value.name


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)
