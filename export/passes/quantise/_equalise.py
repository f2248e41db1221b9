"""Moves a factor for each channel out of an activation and into the weights that read it.

For s > 0, relu(x / s) = relu(x) / s, and so it is for pools, sums and gates. So a stretch of such
values can be divided by s, if each conv that writes it divides and each that reads it multiplies.
After SiLU or hardswish, which do not commute, a Mul does the dividing. A CPU rounds their input
too, so there it is divided as well: (x / s) * gate(s * (x / s)).
"""

from collections.abc import Iterator, Mapping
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
from ._gates import GATES, channels_of, gated_input, own_gate
from ._layers import Layer, has_plain_weights

_COMMUTING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_SMOOTH = ("HardSwish", "Gelu", "Mish")
_FACTORS = ".even"


@dataclass
class Stretch:
    values: list[ir.Value] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    after_smooth: list[ir.Value] = field(default_factory=list)  # each needs a Mul
    gates: list[ir.Node] = field(default_factory=list)  # each needs a Mul before it
    added: list[ir.Value] = field(default_factory=list)  # the results of those Muls


def stretches(model: ir.Model, through_gates: bool) -> Iterator[Stretch]:
    seen: set[ir.Value] = set()
    for node in list(model.graph):
        if _is_layer(node) and required_input(node) not in seen:
            stretch = Stretch()
            is_closed = _grow(stretch, required_input(node), through_gates)
            seen.update(stretch.values)
            if is_closed:
                yield stretch


def divide(stretch: Stretch, factors: np.ndarray) -> dict[ir.Value, ir.Value]:
    """Returns, for each value of the stretch, the one that now holds it divided."""
    for layer in stretch.writers:
        matrix = layer.matrix() / factors.reshape(layer.groups, -1, 1, 1)
        if optional_input(layer.node, 2) is not None:
            store(layer.node, 2, layer.bias() / factors)
        store(layer.node, 1, layer.from_matrix(matrix))
    for layer in stretch.readers:
        matrix = layer.matrix() * factors.reshape(layer.groups, 1, -1, 1)
        store(layer.node, 1, layer.from_matrix(matrix))
    divided = {value: value for value in stretch.values}
    for value in stretch.after_smooth:
        divided[value] = multiplied(value, 1 / factors, readers(value), len(value.shape or ()) - 2)
        stretch.added.append(divided[value])
    for gate in stretch.gates:
        value = required_input(gate)
        stretch.added.append(multiplied(value, factors, [(gate, 0)], len(value.shape or ()) - 2))
    return divided


def undo(stretch: Stretch, factors: np.ndarray, twins: Mapping[ir.Node, ir.Node]) -> None:
    """In a copy of the graph, where `twins` are its nodes. Layers in floats need no Muls."""
    writers, takers = (
        [Layer(twins[x.node]) for x in s] for s in (stretch.writers, stretch.readers)
    )
    divide(Stretch(writers=writers, readers=takers), 1 / factors)
    for mul in (twins[node] for value in stretch.added if (node := value.producer())):
        mul.outputs[0].replace_all_uses_with(required_input(mul))


def multiplied(
    value: ir.Value, factors: np.ndarray, uses: list[tuple[ir.Node, int]], trailing: int
) -> ir.Value:
    """The `uses` get the product. So many axes are `trailing` after the channels."""
    graph, producer = value.graph, value.producer()
    assert graph is not None
    shaped = factors.reshape(-1, *[1] * trailing).astype(np.float32)
    constant = add_initializer(graph, f"{value.name}{_FACTORS}", shaped)
    mul = node_like(value, "Mul", [value, constant])
    mul.name = mul.outputs[0].name = f"{constant.name}.mul"
    mul.metadata_props[MODULE_KEY] = layer_name(producer or uses[0][0])
    if producer is None:
        graph.insert_before(graph[0], mul)
    else:
        graph.insert_after(producer, mul)
    for reader, index in uses:
        reader.replace_input_with(index, mul.outputs[0])
    return mul.outputs[0]


def is_equalising(node: ir.Node) -> bool:
    """Whether `multiplied` made it."""
    return op_type(node) == "Mul" and (node.name or "").endswith(f"{_FACTORS}.mul")


def store(node: ir.Node, index: int, array: np.ndarray) -> None:
    assert node.graph is not None
    old, array = optional_input(node, index), array.astype(np.float32)
    if old and len(old.uses()) == 1 and not old.is_graph_output():
        old.const_value = ir.tensor(array, name=old.name)
        old.shape = ir.Shape(array.shape)
    else:
        name = f"{old.name}" if old else f"{layer_name(node)}.bias"
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, add_initializer(node.graph, name, array))


def _grow(stretch: Stretch, start: ir.Value, through_gates: bool) -> bool:
    """Whether everything that touches the stretch can take the factors."""
    pending, channels = [start], channels_of(start)
    while pending:
        if (value := pending.pop()) in stretch.values:
            continue
        stretch.values.append(value)
        producer = value.producer()
        if (
            producer is None
            or value.is_graph_output()
            or not channels
            or channels_of(value) != channels
        ):
            return False
        if _is_layer(producer):
            stretch.writers.append(Layer(producer))
        elif passing := _passing_inputs(producer, through_gates):
            pending += [required_input(producer, index) for index in passing]
        elif op_type(producer) in _SMOOTH or own_gate(producer):
            stretch.after_smooth.append(value)
        else:
            return False
        for reader, index in readers(value):
            if reader.graph is not value.graph:
                return False
            if _is_layer(reader) and index == 0:
                stretch.readers.append(Layer(reader))
            elif index in _passing_inputs(reader, through_gates):
                pending.append(reader.outputs[0])
            elif through_gates and op_type(reader) in GATES:
                stretch.gates.append(reader)
            else:
                return False
    return True


def _is_layer(node: ir.Node) -> bool:
    return op_type(node) in ("Conv", "Gemm") and has_plain_weights(node)


def _passing_inputs(node: ir.Node, through_gates: bool) -> tuple[int, ...]:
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
    index = gated_input(node)
    return () if index is None or (own_gate(node) and not through_gates) else (index,)


def _keeps_channels(node: ir.Node) -> bool:
    axes, shape = optional_input(node, 1), required_input(node).shape
    given = node.attributes.get_ints("axes") or ()
    given = axes.const_value.numpy().tolist() if axes and axes.const_value is not None else given
    return shape is not None and bool(given) and all(axis % len(shape) > 1 for axis in given)
