"""Respells what TensorRT's parser refuses though it could run it."""

import string

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from ...graph._builder import Builder
from ...graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    required_input,
    set_attributes,
)
from ...report import PaddedOutput
from .._opset import raise_opset
from ._fixed_rows import SELECTIONS, fix_rows
from ._sampling import rule_for

_BYTE, _FLOAT, _INT = ir.DataType.UINT8, ir.DataType.FLOAT, ir.DataType.INT32
_OPSET_OF_REWRITES = 18
_MOVING = (
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather", "Concat"),
    *("Split", "Expand", "Tile", "Identity"),
)


def respell_for_tensorrt(
    model: ir.Model, fixed_shapes: bool
) -> tuple[list[PaddedOutput], list[str]]:
    """With `fixed_shapes`, none depends on the data. Returns the padded outputs, and notes."""
    selects = fixed_shapes and any(op_type(node) in SELECTIONS for node in model.graph)
    found: tuple[list[PaddedOutput], list[str]] = [], []
    if selects or any(map(rule_for, model.graph.all_nodes())):
        raise_opset(model, _OPSET_OF_REWRITES, "the file")
        optimizer.fold_constants(model, onnx_shape_inference=True)
        passes.CommonSubexpressionEliminationPass()(model)  # x[mask] and y[mask] share their rows
        passes.RemoveUnusedNodesPass()(model)
        passes.ShapeInferencePass(strict_mode=False)(model)
        found = fix_rows(model) if selects else found
        for number, node in enumerate(list(model.graph.all_nodes())):
            g = Builder(f"trainops.{node.op_type}{number}")
            if (rule := rule_for(node)) and (y := rule(g, node)) is not None:
                g.replace(node, y.to(node.outputs[0].dtype or _FLOAT))
    for node in model.graph.all_nodes():
        if op_type(node) == "Einsum":
            set_attributes(node, equation=_in_small_letters(attribute(node, "equation")))
    _Bytes(model.graph).move_as_floats()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    return found


def _in_small_letters(equation: str) -> str:
    capitals = sorted(filter(str.isupper, set(equation)))
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    if not capitals or len(capitals) > len(free):
        return equation
    if "->" not in equation:  # the result's axes then follow from the letters' order
        once = sorted(c for c in equation if c.isalpha() and equation.count(c) == 1)
        equation += f"->{'...' * ('...' in equation)}{''.join(once)}"
    return equation.translate(str.maketrans(dict(zip(capitals, free, strict=False))))


class _Bytes:
    """TensorRT can only cast an input from uint8 to floats, and floats to a uint8 output.

    So each uint8 value gets a twin in floats, which whatever only moves or casts it then reads.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.twins: dict[ir.Value | None, ir.Value] = {}

    def move_as_floats(self) -> None:
        nodes = list(self.graph)
        for value in (value for value in self.graph.inputs if value.dtype == _BYTE and nodes):
            self.twins[value] = self._cast(value, _FLOAT, nodes[0])
        for node in nodes:
            op = op_type(node)
            data = node.inputs if op == "Concat" else node.inputs[:1]
            if op in ("Cast", "Shape", *_MOVING) and all(value in self.twins for value in data):
                for index, source in enumerate(data):
                    node.replace_input_with(index, self.twins[source])
                for result in node.outputs if op in _MOVING else ():
                    self._cast_back(result)
            if op == "Cast" and attribute(node, "to") == _BYTE:
                self._wrap_around(node)

    def _cast(self, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
        node = node_like(value, "Cast", [value], {"to": int(dtype)}, dtype)
        self.graph.insert_before(before, node)
        return node.outputs[0]

    def _cast_back(self, value: ir.Value) -> None:
        append_after(value, back := node_like(value, "Cast", [value], {"to": int(_BYTE)}, _BYTE))
        value.type, self.twins[back.outputs[0]] = ir.TensorType(_FLOAT), value

    def _wrap_around(self, node: ir.Node) -> None:
        whole = self._cast(required_input(node), _INT, node)
        modulus = add_initializer(self.graph, "trainops.bytes", np.array(256, np.int32))
        self.graph.insert_before(node, wrapped := node_like(whole, "Mod", [whole, modulus]))
        self.twins[node.outputs[0]] = self._cast(wrapped.outputs[0], _FLOAT, node)
        node.replace_input_with(0, self.twins[node.outputs[0]])
