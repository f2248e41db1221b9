"""Decides which inputs of which nodes pass through a Q/DQ pair, so that the target fuses them.

TensorRT quantises what goes into a layer, and fuses whatever follows up to the next Q. ONNX Runtime
replaces DQ, operator and Q by one integer kernel, so there the result needs a pair too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ...graph._flow import on_data
from ...graph._nodes import attribute, op_type, optional_input, readers, required_input, sole_reader
from ._gates import gated_input, is_map, scaled_gate
from ._grid import Scheme
from ._layers import rounded_inputs

_SAME_STEP = ("MaxPool", "AveragePool", "Concat")  # these then work on the codes as they are
_MOVE_CODES = ("MaxPool", "Concat", "Split", "Slice", "Resize")  # on a CPU


@dataclass
class Placement:
    uses: dict[ir.Value, list[tuple[ir.Node, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The layers for whose sake each value is rounded.
    owners: dict[ir.Value, set[ir.Node]] = field(default_factory=lambda: defaultdict(set))
    integer: set[ir.Value] = field(default_factory=set)  # what a CPU's integer kernels make
    followers: list[ir.Node] = field(default_factory=list)  # the kernels among those of no layer
    _ties: dict[ir.Value, set[ir.Value]] = field(default_factory=dict)

    def add(self, node: ir.Node, index: int, owners: Iterable[ir.Node]) -> None:
        if (node, index) not in (uses := self.uses[value := required_input(node, index)]):
            uses.append((node, index))
        self.owners[value].update(owners)

    def tied(self, values: Iterable[ir.Value | None]) -> set[ir.Value]:
        return set().union(*(self._ties.get(value, {value}) for value in values if value))

    def tie(self, values: Iterable[ir.Value | None]) -> None:
        tied = self.tied(values)
        self._ties.update(dict.fromkeys(tied, tied))

    def groups(self) -> Iterator[list[ir.Value]]:
        """The values that share a step."""
        found = defaultdict(list)
        for value in self.uses:
            found[id(self._ties.get(value, value))].append(value)
        return iter(found.values())


def place(model: ir.Model, layers: Collection[ir.Node], scheme: Scheme) -> Placement:
    placement, chosen = Placement(), set(layers)
    data = {value for value in on_data(model) if value.dtype == ir.DataType.FLOAT}
    for node in (node for node in model.graph if node in chosen):
        for index in rounded_inputs(node):
            placement.add(node, index, [node])
    if scheme.for_cpu:
        _for_onnxruntime(model, chosen, placement, data)
    else:
        _for_tensorrt(model, chosen, placement, data)
    return placement


def clip_of(value: ir.Value) -> tuple[float, float] | None:
    """The ends of the node that makes the value, if a Q can do its clipping."""
    node = value.producer()
    if op_type(node) == "HardSigmoid":
        return 0, 1
    if node is None or op_type(node) != "Clip":
        return None
    ends = [end and end.const_value for end in (optional_input(node, i) for i in (1, 2))]
    if ends[0] is None or ends[1] is None:
        return None
    low, high = (float(end.numpy().item()) for end in ends)  # type: ignore[union-attr]
    return (low, high) if low <= 0 < high else None


def _for_tensorrt(
    model: ir.Model, layers: set[ir.Node], placement: Placement, data: set[ir.Value]
) -> None:
    depths: dict[ir.Value | None, int] = defaultdict(int)
    for node in model.graph:
        depth = max((depths[value] for value in node.inputs if value in data), default=0)
        depths.update(dict.fromkeys(node.outputs, depth + (node in layers)))
        is_sum = op_type(node) == "Add" and data.issuperset(node.inputs)
        # The conv of the longer branch takes up the add, if the other input is quantised.
        if sides := [i for i in (0, 1) if is_sum and _is_own_conv(required_input(node, i), layers)]:
            side = max(sides, key=lambda i: depths[node.inputs[i]])
            if len(sides) == 2:
                placement.add(node, 1 - side, filter(None, [required_input(node, side).producer()]))
            elif node.inputs[1 - side] in placement.uses:  # else it is stored in floats anyway
                placement.add(node, 1 - side, [])
    for node in reversed(model.graph):
        is_passive = op_type(node) in _SAME_STEP and data.issuperset(node.inputs)
        if is_passive and _is_wholly_quantised(node.outputs[0], placement):
            for index in range(len(node.inputs)):
                placement.add(node, index, placement.owners[node.outputs[0]])
            placement.tie([*node.inputs, node.outputs[0]])


def _for_onnxruntime(
    model: ir.Model, layers: set[ir.Node], placement: Placement, data: set[ir.Value]
) -> None:
    wanted, candidates = set(placement.uses), set()  # a rounding must spare a later one
    for node in reversed(model.graph):
        sources = [node.inputs[index] for index in _integer_inputs(node)]
        is_wanted = op_type(node) == "GlobalAveragePool" or wanted.intersection(_results(node))
        if sources and data.issuperset(sources) and is_wanted:
            candidates.add(node)
            wanted.update(filter(None, sources))
    origins: dict[ir.Value | None, tuple[int, ir.Node]] = {}  # the last conv before each
    for number, node in enumerate(model.graph):
        origin: tuple[int, ir.Node] | None = None
        if node in layers:
            # Dense layers have kernels with a float result, which spares a rounding.
            origin = (number, node) if node.op_type == "Conv" else None
        elif node in candidates:
            indices = _integer_inputs(node) if (gated := gated_input(node)) is None else [gated]
            sources = [node.inputs[index] for index in indices]
            if all(value in placement.uses for value in sources):
                origin = max((origins[v] for v in sources if v in origins), default=None)
        results = _results(node) if origin else []
        if origin is None or any(y.is_graph_output() or y not in data for y in results):
            continue
        for result in results:
            origins[result] = origin
            placement.integer.add(result)
            for reader, index in readers(result):
                placement.add(reader, index, [origin[1]])
        if node not in layers:
            _follow(node, results, placement, origin[1])


def _follow(node: ir.Node, results: list[ir.Value], placement: Placement, owner: ir.Node) -> None:
    placement.followers.append(node)
    sources = [required_input(node, index) for index in _integer_inputs(node)]
    for index, value in zip(_integer_inputs(node), sources, strict=True):
        placement.add(node, index, [] if value in placement.uses else [owner])
    # A range that is shared with other branches would reach beyond a Clip's.
    is_clipped = len(sources) > 1 and any(map(clip_of, placement.tied(sources)))
    if op_type(node) in _MOVE_CODES and results == list(node.outputs) and not is_clipped:
        placement.tie([*sources, *results])


def _integer_inputs(node: ir.Node) -> list[int]:
    """Those that ONNX Runtime's kernel takes as codes. Empty if it has no such kernel."""
    op = op_type(node)
    if op in ("Add", "Concat") or gated_input(node) is not None:
        return list(range(len(node.inputs)))
    has_kernel = {
        "HardSigmoid": lambda: is_map(required_input(node)) and attribute(node, "alpha", 1) > 0,
        "Mul": lambda: scaled_gate(node),
        "Resize": lambda: attribute(node, "mode", "nearest") == "nearest",
        "MaxPool": lambda: len(node.outputs) == 1,
    }
    plain = "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu", "Split", "Slice"
    return [0] if op in plain or (op in has_kernel and has_kernel[op]()) else []


def _results(node: ir.Node) -> list[ir.Value]:
    """The Q after a ReLU or ReLU6 does its work, so ONNX Runtime drops it."""
    reader = sole_reader(node.outputs[0]) if len(node.outputs) == 1 else None
    if reader is None or op_type(node) in _MOVE_CODES:
        return list(node.outputs)
    if op_type(reader) == "HardSigmoid":
        return list((reader if scaled_gate(node) else node).outputs)
    is_dropped = op_type(reader) == "Relu" or clip_of(reader.outputs[0])
    return list((reader if is_dropped else node).outputs)


def _is_own_conv(value: ir.Value, layers: Collection[ir.Node]) -> bool:
    producer = value.producer()
    return producer in layers and op_type(producer) == "Conv" and sole_reader(value) is not None


def _is_wholly_quantised(value: ir.Value, placement: Placement) -> bool:
    uses = placement.uses.get(value, [])
    return bool(uses) and len(uses) == len(readers(value)) and not value.is_graph_output()
