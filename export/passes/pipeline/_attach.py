"""Puts the steps before and after a network into its graph. They are in fp32, whatever it is in."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...graph._builder import FLOAT, INT32, Builder, Expr
from ...graph._nodes import add_initializer, attribute, op_type, optional_input, readers
from ...graph._pipeline import DETECTIONS, MASK, PICTURES, PIXELS, Fit, Pipeline
from ...graph._terms import read_terms, write_terms
from ._answers import detections, mask
from ._pictures import Axis, fitted


def with_pipeline(network: ir.Model, pipeline: Pipeline, outputs: dict[str, str]) -> ir.Model:
    """`outputs` are the model's that the network kept."""
    model = network.clone()
    graph, g = model.graph, Builder("trainops.pipeline")
    x = graph.inputs[0]
    assert x.shape is not None
    batch, sides = x.shape[0], ["height", "width"] if pipeline.fit else x.shape[2:]
    if pipeline.fit:
        axes = _take_pictures(g, graph, pipeline.fit)
    else:
        axes = [Axis(n, n, g.of(0), n) for n in (g.of(x).size(2), g.of(x).size(3))]

    raw = [g.of(value) for value in graph.outputs]
    if pipeline.nms:
        rows = [batch, pipeline.nms.max_detections]
        types, shapes = [INT32, FLOAT, FLOAT, INT32], [[batch], [*rows, 4], rows, rows]
        results = detections(g, raw, axes, pipeline.nms)
        _give(g, graph, list(zip(results, DETECTIONS, types, shapes, strict=True)))
    elif pipeline.mask_classes:
        _give(g, graph, [(mask(g, raw[0], axes, pipeline), MASK, INT32, [batch, *sides])])

    write_terms(model, replace(read_terms(model), pipeline=pipeline, outputs=outputs))
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    return model


def _take_pictures(g: Builder, graph: ir.Graph, fit: Fit) -> list[Axis]:
    x = graph.inputs[0]
    assert x.shape is not None and x.dtype is not None
    _free(graph, PICTURES)
    pictures = ir.val(PICTURES, ir.DataType.UINT8, ir.Shape([x.shape[0], "height", "width", 3]))
    y, axes = fitted(g, g.of(pictures), fit)
    y.value.name, y.value.type, y.value.shape = PIXELS, ir.TensorType(FLOAT), x.shape.copy()

    shift = -255 * np.array(fit.mean).reshape(1, -1, 1, 1)
    scale = 1 / (255 * np.array(fit.std).reshape(1, -1, 1, 1))
    convs = [node for node, index in readers(x) if index == 0 and _takes_a_scale(node)]
    folds = len(convs) == len(readers(x)) and not x.is_graph_output()
    # A conv pads with zeros, which stand for the mean only once that is taken off.
    folds_shift = folds and not any(map(_pads, convs))
    if shift.any() and not folds_shift:
        y = y + shift.astype(np.float32)
    for conv in convs if folds else ():
        _fold(graph, conv, scale, shift * folds_shift)
    y = y if folds else y * scale.astype(np.float32)
    y = y if x.dtype == FLOAT else y.to(x.dtype)
    y.value.type, y.value.shape = x.type, x.shape.copy()
    graph.insert_before(graph[0], g.nodes)
    g.nodes = []
    x.replace_all_uses_with(y.value, replace_graph_outputs=True)
    graph.inputs[0] = pictures
    return axes


def _takes_a_scale(node: ir.Node) -> bool:
    weights = [value.const_value for value in node.inputs[1:] if value is not None]
    is_plain = all(weight is not None and weight.dtype == FLOAT for weight in weights)
    return op_type(node) == "Conv" and attribute(node, "group", 1) == 1 and is_plain


def _pads(conv: ir.Node) -> bool:
    return any(attribute(conv, "pads", ())) or attribute(conv, "auto_pad", "").startswith("SAME")


def _fold(graph: ir.Graph, conv: ir.Node, scale: np.ndarray, shift: np.ndarray) -> None:
    stored = (optional_input(conv, index) for index in (1, 2))
    weight, bias = (v.const_value.numpy() if v and v.const_value is not None else 0 for v in stored)
    weight = weight * scale
    conv.resize_inputs(3)
    for index, array in enumerate((weight, bias + (weight * shift).sum((1, 2, 3))), 1):
        name = f"{conv.name}.{('weight', 'bias')[index - 1]}"
        conv.replace_input_with(index, add_initializer(graph, name, array.astype(np.float32)))


def _give(g: Builder, graph: ir.Graph, outputs: list[tuple[Expr, str, ir.DataType, list]]) -> None:
    graph.outputs.clear()
    for result, name, dtype, shape in outputs:
        _free(graph, name)
        value = result.value
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    graph.extend(g.nodes)
    graph.outputs.extend(result.value for result, *_ in outputs)


def _free(graph: ir.Graph, name: str) -> None:
    if value := ir.convenience.create_value_mapping(graph).get(name):
        value.name = f"{name}.inner"
