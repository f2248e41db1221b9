"""Rewrites a folded graph, exactly, into forms that have integer kernels or need less rounding."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...graph._marks import MODULE_KEY, layer_name
from ...graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    optional_input,
    readers,
    remove,
    required_input,
    sole_reader,
)
from ._depthwise import pad_depthwise
from ._grid import Scheme
from ._layers import Layer, has_plain_weights
from ._taps import crop_idle_taps

GELU_OPSET = 20


def choose_forms(model: ir.Model, scheme: Scheme) -> None:
    if model.opset_imports[""] >= GELU_OPSET:
        for erf in _nodes(model, "Erf"):
            _join_gelu(erf)
        passes.RemoveUnusedNodesPass()(model)
    if not scheme.for_cpu:
        return
    crop_idle_taps(model)
    for node in _nodes(model, "Gelu"):
        _as_dense_layers(node)
    for node in _nodes(model, "HardSwish"):
        x = required_input(node)
        gate = _before(node, "HardSigmoid", [x], x.shape, alpha=1 / 6, beta=0.5)
        _take_place(node, _before(node, "Mul", [x, gate], x.shape))
    for node in _nodes(model, "ReduceMean"):
        _as_pool(node)
    for value in list(model.graph.outputs):  # an integer conv needs a Q after it
        source = value.producer()
        if source and op_type(source) in ("Relu", "Clip"):
            source = required_input(source).producer()
        if source and op_type(source) == "Conv":
            append_after(value, node_like(value, "Identity", [value]))
    passes.RemoveUnusedNodesPass()(model)
    pad_depthwise(model)
    passes.NameFixPass()(model)


def _join_gelu(erf: ir.Node) -> None:
    """x * 0.5 * (1 + erf(x / sqrt 2)), in any order. One node takes half the time of the five."""
    inner, add = required_input(erf).producer(), sole_reader(erf.outputs[0])
    x = _beside(inner, "Div", math.sqrt(2)) or _beside(inner, "Mul", math.sqrt(0.5))
    if x is None or add is None or _beside(add, "Add", 1) is None:
        return
    first = sole_reader(add.outputs[0])
    if first is None or op_type(first) != "Mul":
        return
    other = required_input(first, first.inputs[0] is add.outputs[0])
    last = first if _beside(other.producer(), "Mul", 0.5) is x else None
    if last is None and (second := sole_reader(first.outputs[0])) and op_type(second) == "Mul":
        halves_first = _beside(first, "Mul", 0.5) is not None and x in second.inputs
        halves_last = other is x and _beside(second, "Mul", 0.5) is not None
        last = second if halves_first or halves_last else None
    if last:
        _take_place(last, _before(last, "Gelu", [x], x.shape))


def _beside(node: ir.Node | None, op: str, number: float) -> ir.Value | None:
    """The other operand, if the node is that operator with that number."""
    if node is None or op_type(node) != op:
        return None
    for index in (1,) if op == "Div" else (0, 1):
        tensor = required_input(node, index).const_value
        if tensor is not None and tensor.shape == () and np.isclose(tensor.numpy(), number, 1e-6):
            return node.inputs[1 - index]
    return None


def _as_dense_layers(gelu: ir.Node) -> None:
    """Pointwise convs around a GELU. Unlike a conv's, a dense layer's kernel gives floats."""
    first, last = required_input(gelu).producer(), sole_reader(gelu.outputs[0])
    if not (first and last and _is_pointwise(first) and _is_pointwise(last)):
        return
    if not sole_reader(first.outputs[0]) or (shape := required_input(first).shape) is None:
        return
    leading, rank = [shape[0], *shape[2:]], len(shape)
    perm = [0, *range(2, rank), 1]
    x = _before(last, "Transpose", [required_input(first)], [*leading, shape[1]], perm=perm)
    for conv in first, last:
        assert conv.graph is not None
        layer, name = Layer(conv), layer_name(conv)
        weight = np.ascontiguousarray(layer.matrix()[0, :, :, 0].T)
        sizes = [*leading, weight.shape[1]]
        for op, array in ("MatMul", weight), ("Add", layer.bias().astype(np.float32)):
            constant = add_initializer(conv.graph, f"{name}.{op.lower()}", array)
            x = _before(last, op, [x, constant], sizes, owner=conv)
        if conv is first:
            form = attribute(gelu, "approximate", "none")
            x = _before(last, "Gelu", [x], sizes, owner=gelu, approximate=form)
    back = np.argsort(perm).tolist()
    _take_place(last, _before(last, "Transpose", [x], last.outputs[0].shape, perm=back))


def _is_pointwise(node: ir.Node) -> bool:
    if op_type(node) != "Conv" or not has_plain_weights(node) or Layer(node).groups > 1:
        return False
    sizes = {*Layer(node).weight.shape[2:], *attribute(node, "strides", ())}
    return sizes == {1} and not any(attribute(node, "pads", ()))


def _as_pool(node: ir.Node) -> None:
    x, axes = required_input(node), optional_input(node, 1)
    if x.shape is None or len(x.shape) != 4 or axes is None or axes.const_value is None:
        return
    if x.dtype != ir.DataType.FLOAT or sorted(axes.const_value.numpy() % 4) != [2, 3]:
        return
    y = _before(node, "GlobalAveragePool", [x], [*x.shape[:2], 1, 1])
    if not attribute(node, "keepdims", 1):
        y = _before(node, "Flatten", [y], node.outputs[0].shape)
    _take_place(node, y)


def _nodes(model: ir.Model, op: str) -> list[ir.Node]:
    found = (node for node in model.graph if op_type(node) == op)
    return [node for node in found if readers(node.outputs[0]) or node.outputs[0].is_graph_output()]


def _before(
    node: ir.Node,
    op: str,
    inputs: list[ir.Value],
    shape: ir.Shape | list | None,
    owner: ir.Node | None = None,
    **attributes: float | str | list[int],
) -> ir.Value:
    assert node.graph is not None
    new = node_like(inputs[0], op, inputs, attributes)
    new.outputs[0].shape = None if shape is None else ir.Shape(list(shape))
    new.metadata_props.update((owner or node).metadata_props)
    new.metadata_props[MODULE_KEY] = layer_name(owner or node)
    node.graph.insert_before(node, new)
    return new.outputs[0]


def _take_place(node: ir.Node, value: ir.Value) -> None:
    old = node.outputs[0]
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    value.name, value.shape, old.name = old.name, old.shape, f"{old.name}.old"
    remove(node)
