"""One attempt to fold: rules walk the graph and plan edits, which are made only if all agree."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import op_type, optional_input, readers, remove, required_input, sole_reader
from ._affine import Affine, Inexact
from ._norms import as_affine
from ._weights import is_shared, rounded, store

# Makes the node's output y become affine(y).
BackwardRule = Callable[["Plan", ir.Node, Affine], None]
# Makes the node treat its input number `index`, x, as it would have treated affine(x).
ForwardRule = Callable[["Plan", ir.Node, int, Affine], None]

MAX_NODES = 128  # a bound on each walk keeps the whole pass linear in the graph


class Plan:
    def __init__(
        self, backward: Mapping[str, BackwardRule], forward: Mapping[str, ForwardRule]
    ) -> None:
        self._backward, self._forward = backward, forward
        self._visited: set[ir.Node] = set()
        self.edits: list[Callable[[], None]] = []
        self.changed: list[ir.Value] = []  # these will hold other numbers than before
        self.absorbed: list[ir.Node] = []
        self.layers: list[ir.Node] = []
        self.copied_bytes = 0

    def push_back(self, value: ir.Value, affine: Affine) -> None:
        producer = value.producer()
        if producer is None:
            raise Inexact("no layer comes before it")
        if sole_reader(value) is None:
            raise Inexact(f"the output of {layer_name(producer)} is also used elsewhere")
        self.changed.append(value)
        self.back_into(producer, affine)

    def push_forward(self, value: ir.Value, affine: Affine) -> None:
        if value.is_graph_output():
            raise Inexact("no layer comes after it")
        self.changed.append(value)
        for node, index in readers(value):
            if node.graph is not value.graph:
                raise Inexact("a branch or loop reads its output")
            self.forward_into(node, index, affine)

    def back_into(self, node: ir.Node, affine: Affine) -> None:
        self._visit(node)
        if found := as_affine(node):
            self._absorb(node, found[0], hand_over_name=True)
            self.push_back(required_input(node, found[0]), affine.after(found[1]))
        elif rule := self._backward.get(op_type(node)):
            rule(self, node, affine)
        else:
            raise Inexact(f"it cannot move back through {op_type(node)}")

    def forward_into(self, node: ir.Node, index: int, affine: Affine) -> None:
        self._visit(node)
        if found := as_affine(node):
            self._absorb(node, found[0], hand_over_name=False)
            self.push_forward(node.outputs[0], found[1].after(affine))
        elif rule := self._forward.get(op_type(node)):
            rule(self, node, index, affine)
        else:
            raise Inexact(f"it cannot move forward through {op_type(node)}")

    def set_weight(self, layer: ir.Node, weight: np.ndarray) -> None:
        self.layers.append(layer)
        self.set_input(layer, 1, weight)

    def set_bias(self, layer: ir.Node, bias: np.ndarray) -> None:
        if optional_input(layer, 2) is not None or bias.any():
            self.set_input(layer, 2, bias)

    def set_input(self, node: ir.Node, index: int, exact: np.ndarray) -> None:
        array = rounded(exact, node)
        if is_shared(optional_input(node, index)):
            self.copied_bytes += array.nbytes
        self.edits.append(partial(store, node, index, exact, array))

    def apply(self) -> None:
        for value in self.changed:
            value.name = f"{value.name}.folded"
        for edit in self.edits:
            edit()

    def _visit(self, node: ir.Node) -> None:
        if node in self._visited:
            raise Inexact(f"it reaches {layer_name(node)} by two paths")
        if len(self._visited) >= MAX_NODES:
            raise Inexact(f"it would have to pass more than {MAX_NODES} nodes")
        self._visited.add(node)

    def _absorb(self, node: ir.Node, index: int, hand_over_name: bool) -> None:
        def bypass() -> None:
            source, result = required_input(node, index), node.outputs[0]
            result.replace_all_uses_with(source, replace_graph_outputs=True)
            remove(node)
            if hand_over_name:
                source.name = result.name
                source.type, source.shape = source.type or result.type, source.shape or result.shape

        self.absorbed.append(node)
        self.edits.append(bypass)
