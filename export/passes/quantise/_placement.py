"""Decides which inputs of which nodes pass through a Q/DQ pair, so that the target fuses them.

TensorRT quantises what goes into a layer, and fuses whatever follows up to the next Q. ONNX Runtime
replaces DQ, operator and Q by one integer kernel, so there the result needs a pair too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ...graph._flow import on_data
from ...graph._nodes import op_type, readers, required_input, sole_reader
from ._grid import Scheme

_SAME_STEP = ("MaxPool", "AveragePool", "Concat")  # these then work on the codes as they are
_INTEGER_ON_CPU = (*_SAME_STEP, "Add", "GlobalAveragePool")


@dataclass
class Placement:
    uses: dict[ir.Value, list[tuple[ir.Node, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    _ties: dict[ir.Value, set[ir.Value]] = field(default_factory=dict)

    def add(self, node: ir.Node, index: int) -> None:
        if (node, index) not in (uses := self.uses[required_input(node, index)]):
            uses.append((node, index))

    def tie(self, node: ir.Node) -> None:
        values = (*node.inputs, node.outputs[0])
        tied = set().union(*(self._ties.get(value, {value}) for value in values if value))
        self._ties.update(dict.fromkeys(tied, tied))

    def groups(self) -> Iterator[list[ir.Value]]:
        """The values that share a step."""
        found = defaultdict(list)
        for value in self.uses:
            found[id(self._ties.get(value, value))].append(value)
        return iter(found.values())


def place(model: ir.Model, layers: Collection[ir.Node], scheme: Scheme) -> Placement:
    placement = Placement()
    data = {value for value in on_data(model) if value.dtype == ir.DataType.FLOAT}
    for node in layers:
        placement.add(node, 0)
    if scheme.for_cpu:
        _for_onnxruntime(model, layers, placement, data)
    else:
        _for_tensorrt(model, layers, placement, data)
    return placement


def _for_tensorrt(
    model: ir.Model, layers: Collection[ir.Node], placement: Placement, data: set[ir.Value]
) -> None:
    depths: dict[ir.Value | None, int] = defaultdict(int)
    for node in model.graph:
        depth = max((depths[value] for value in node.inputs if value in data), default=0)
        depths.update(dict.fromkeys(node.outputs, depth + (node in layers)))
        if op_type(node) == "Add" and data.issuperset(node.inputs):
            # The conv of the longer branch takes up the add, if the other input is quantised.
            sides = [i for i in (0, 1) if _is_own_conv(required_input(node, i), layers)]
            if sides:
                placement.add(node, 1 - max(sides, key=lambda i: depths[node.inputs[i]]))
    for node in reversed(model.graph):
        is_passive = op_type(node) in _SAME_STEP and data.issuperset(node.inputs)
        if is_passive and _is_wholly_quantised(node.outputs[0], placement):
            for index in range(len(node.inputs)):
                placement.add(node, index)
            placement.tie(node)


def _for_onnxruntime(
    model: ir.Model, layers: Collection[ir.Node], placement: Placement, data: set[ir.Value]
) -> None:
    integer: set[ir.Value | None] = set()  # values that an integer kernel makes
    for node in model.graph:
        if node in layers:
            # Dense layers have kernels with a float result, which spares a rounding.
            joins = node.op_type == "Conv"
        else:
            is_fed = all(value in integer or value in placement.uses for value in node.inputs)
            joins = op_type(node) in _INTEGER_ON_CPU and is_fed and bool(integer & {*node.inputs})
        result = _after_relu(node.outputs[0]) if joins else None
        if result is None or result.is_graph_output() or result not in data:
            continue
        integer.add(result)
        for reader, index in readers(result):
            placement.add(reader, index)
        if node not in layers:
            for index in range(len(node.inputs)):
                placement.add(node, index)
            if op_type(node) in ("MaxPool", "Concat") and result is node.outputs[0]:
                placement.tie(node)


def _after_relu(value: ir.Value) -> ir.Value:
    """The Q after a ReLU or ReLU6 does its work, so ONNX Runtime drops it."""
    reader = sole_reader(value)
    return reader.outputs[0] if reader and op_type(reader) in ("Relu", "Clip") else value


def _is_own_conv(value: ir.Value, layers: Collection[ir.Node]) -> bool:
    producer = value.producer()
    return producer in layers and op_type(producer) == "Conv" and sole_reader(value) is not None


def _is_wholly_quantised(value: ir.Value, placement: Placement) -> bool:
    uses = placement.uses.get(value, [])
    return bool(uses) and len(uses) == len(readers(value)) and not value.is_graph_output()
