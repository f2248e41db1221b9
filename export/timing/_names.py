"""Gives the nodes that a runtime has fused and renamed their PyTorch names back."""

import re
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from ..graph._marks import layer_name
from ..graph._nodes import op_type, sole_reader
from ..report import LayerTime

_MAIN = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FUSED_BEHIND = 3  # nodes, such as the add and the ReLU after a conv


def by_layer(times: Mapping[tuple[str, str], float], model: ir.Model | None) -> list[LayerTime]:
    """Slowest first. What the runtime added itself, such as a change of layout, keeps its name."""
    known: dict[str, ir.Node] = {}
    for node in model.graph.all_nodes() if model else ():
        known.update({name: node for name in (*(v.name for v in node.outputs), node.name) if name})
    totals: dict[str, float] = defaultdict(float)
    ops: dict[str, dict[str, None]] = defaultdict(dict)
    for (name, op), ms in times.items():
        nodes = [hit for part in re.split(r" \+ |[(),] ?", name) if (hit := _find(part, known))]
        main = next((node for node in nodes if node.op_type in _MAIN), nodes[0] if nodes else None)
        if main is not None and any(kind in op for kind in _MAIN):
            main = _weighted_before(main)
        layer = layer_name(main) if main else re.sub(r"_token_\d+$", "", name)
        totals[layer] += ms
        ops[layer][op or (main.op_type if main else "")] = None
    whole = sum(totals.values()) or 1
    found = [LayerTime(name, ", ".join(ops[name]), ms, ms / whole) for name, ms in totals.items()]
    return sorted(found, key=lambda layer: -layer.ms)


def _find(name: str, known: Mapping[str, ir.Node]) -> ir.Node | None:
    """Runtimes add to the end of a node's or a value's name."""
    name = name.removeprefix("fused ")
    ends = [len(name), *(found.start() for found in reversed(list(re.finditer(r"[_/ ]", name))))]
    return next((known[name[:end]] for end in ends if name[:end] in known), None)


def _weighted_before(node: ir.Node) -> ir.Node:
    """ONNX Runtime names a fused conv after the last value that it computes."""
    nodes = [node]
    for _ in range(1 + _FUSED_BEHIND):
        if found := [candidate for candidate in nodes if op_type(candidate) in _MAIN]:
            return found[0]
        values = (value for n in nodes for value in n.inputs if value and sole_reader(value))
        nodes = [producer for value in values if (producer := value.producer())]
    return node
