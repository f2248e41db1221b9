"""Moves a factor for each channel out of an activation and into the weights that read it.

For s > 0, relu(x / s) = relu(x) / s, and so it is for pools, sums and gates. So a stretch of such
values can be divided by s, if each conv that writes it divides and each that reads it multiplies.
After SiLU or hardswish, which do not commute, a Mul does the dividing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...graph._marks import MODULE_KEY, layer_name
from ...graph._nodes import (
    add_initializer,
    node_like,
    op_type,
    optional_input,
    readers,
    required_input,
)
from ._layers import Layer, has_plain_weights

_COMMUTING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_GATES = ("Sigmoid", "HardSigmoid")
_SMOOTH = ("HardSwish", "Gelu", "Mish")


@dataclass
class Stretch:
    values: list[ir.Value] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    after_smooth: list[ir.Value] = field(default_factory=list)  # each needs a Mul


def stretches(model: ir.Model) -> Iterator[Stretch]:
    seen: set[ir.Value] = set()
    for node in list(model.graph):
        if _is_layer(node) and required_input(node) not in seen:
            stretch = Stretch()
            is_closed = _grow(stretch, required_input(node))
            seen.update(stretch.values)
            if is_closed:
                yield stretch


def divide(stretch: Stretch, factors: np.ndarray) -> dict[ir.Value, ir.Value]:
    """Returns, for each value of the stretch, the one that now holds it divided."""
    for layer in stretch.writers:
        matrix = layer.matrix() / factors.reshape(layer.groups, -1, 1, 1)
        if optional_input(layer.node, 2) is not None:
            _store(layer.node, 2, layer.bias() / factors)
        _store(layer.node, 1, layer.from_matrix(matrix))
    for layer in stretch.readers:
        matrix = layer.matrix() * factors.reshape(layer.groups, 1, -1, 1)
        _store(layer.node, 1, layer.from_matrix(matrix))
    divided = {value: value for value in stretch.values}
    for value in stretch.after_smooth:
        divided[value] = _multiplied(value, 1 / factors)
    return divided


def divide_before_activation(layer: Layer, factors: np.ndarray) -> None:
    """Only the conv's own output is divided, for a runtime that rounds it. A Mul undoes that."""
    divide(Stretch(writers=[layer]), factors)
    _multiplied(layer.node.outputs[0], factors)


def feeds_smooth_activation(value: ir.Value) -> bool:
    nodes = [node for node, _ in readers(value)]
    is_smooth = any(op_type(node) in _SMOOTH or _is_self_gated(node) for node in nodes)
    return is_smooth and not value.is_graph_output() and bool(_channels(value))


def _multiplied(value: ir.Value, factors: np.ndarray) -> ir.Value:
    """The value's readers get the product."""
    producer, uses = value.producer(), readers(value)
    assert producer is not None and producer.graph is not None
    shaped = factors.reshape(-1, *[1] * (len(value.shape or ()) - 2)).astype(np.float32)
    constant = add_initializer(producer.graph, f"{value.name}.even", shaped)
    mul = node_like(value, "Mul", [value, constant])
    mul.metadata_props[MODULE_KEY] = layer_name(producer)
    producer.graph.insert_after(producer, mul)
    for reader, index in uses:
        reader.replace_input_with(index, mul.outputs[0])
    return mul.outputs[0]


def _store(node: ir.Node, index: int, array: np.ndarray) -> None:
    assert node.graph is not None
    old = required_input(node, index)
    if len(old.uses()) == 1 and not old.is_graph_output():
        old.const_value = ir.tensor(array.astype(np.float32), name=old.name)
        old.shape = ir.Shape(array.shape)
    else:
        node.replace_input_with(
            index, add_initializer(node.graph, f"{old.name}", array.astype(np.float32))
        )


def _grow(stretch: Stretch, start: ir.Value) -> bool:
    """Whether everything that touches the stretch can take the factors."""
    pending, channels = [start], _channels(start)
    while pending:
        if (value := pending.pop()) in stretch.values:
            continue
        stretch.values.append(value)
        producer = value.producer()
        if (
            producer is None
            or value.is_graph_output()
            or not channels
            or _channels(value) != channels
        ):
            return False
        if _is_layer(producer):
            stretch.writers.append(Layer(producer))
        elif passing := _passing_inputs(producer):
            pending += [required_input(producer, index) for index in passing]
        elif op_type(producer) in _SMOOTH or _is_self_gated(producer):
            stretch.after_smooth.append(value)
        else:
            return False
        for reader, index in readers(value):
            if reader.graph is value.graph and _is_layer(reader) and index == 0:
                stretch.readers.append(Layer(reader))
            elif reader.graph is value.graph and index in _passing_inputs(reader):
                pending.append(reader.outputs[0])
            else:
                return False
    return True


def _is_layer(node: ir.Node) -> bool:
    return op_type(node) in ("Conv", "Gemm") and has_plain_weights(node)


def _channels(value: ir.Value) -> int:
    size = value.shape[1] if value.shape is not None and len(value.shape) > 1 else 0
    return size if isinstance(size, int) else 0


def _passing_inputs(node: ir.Node) -> tuple[int, ...]:
    """The inputs whose factors, if all have them, come out unchanged."""
    op = op_type(node)
    shapes = [value.shape if value else None for value in (*node.inputs[:2], *node.outputs[:1])]
    if op in _COMMUTING or (op == "ReduceMean" and _keeps_channels(node)):
        return (0,)
    if op in ("Flatten", "Reshape", "Squeeze") and shapes[0] is not None and shapes[-1] is not None:
        return (0,) if all(size == 1 for size in (*shapes[0][2:], *shapes[-1][2:])) else ()
    if op not in ("Add", "Mul") or len({len(s) if s is not None else -1 for s in shapes}) > 1:
        return ()
    if op == "Add":
        return 0, 1
    gates = [op_type(required_input(node, index).producer()) in _GATES for index in (0, 1)]
    return (gates.index(False),) if sum(gates) == 1 and not _is_self_gated(node) else ()


def _keeps_channels(node: ir.Node) -> bool:
    axes, shape = optional_input(node, 1), required_input(node).shape
    given = node.attributes.get_ints("axes") or ()
    given = axes.const_value.numpy().tolist() if axes and axes.const_value is not None else given
    return shape is not None and bool(given) and all(axis % len(shape) > 1 for axis in given)


def _is_self_gated(node: ir.Node) -> bool:
    """x * sigmoid(x)."""
    if op_type(node) != "Mul":
        return False
    pairs = ((required_input(node, i).producer(), node.inputs[1 - i]) for i in (0, 1))
    return any(gate and op_type(gate) in _GATES and gate.inputs[0] is x for gate, x in pairs)
