"""Finds the batch norms: BatchNormalization nodes, and chains of per-channel Mul and Add."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...core._statistics import check_statistics
from ...graph._marks import layer_name, module_of
from ...graph._nodes import attribute, op_type, required_input, sole_reader
from ...report import BatchNormFate
from ._affine import Affine, Inexact
from ._weights import constant

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
USES_BATCH_STATISTICS = "it uses the batch's own statistics, so the output depends on the batch"


@dataclass
class Norm:
    nodes: list[ir.Node]
    fate: BatchNormFate


def find_norms(model: ir.Model) -> list[Norm]:
    """In the graph's order. Refuses statistics that are not finite."""
    norms: list[Norm] = []
    chained: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        if op_type(node) == "BatchNormalization":
            fate = BatchNormFate(layer_name(node), "batch norm", "kept")
            roles = ("weight", "bias", "running mean", "running variance")
            arrays = zip(roles, map(constant, node.inputs[1:]), strict=False)
            check_statistics(fate.name, {role: a for role, a in arrays if a is not None})
            if uses_batch_statistics(node):
                fate.reason = USES_BATCH_STATISTICS
            norms.append(Norm([node], fate))
        elif node not in chained:
            chain = _chain_from(node)
            chained.update(chain)
            for link, affine in chain.items():
                if link.op_type in ("Mul", "Div") and affine.axes:
                    fate = BatchNormFate(layer_name(link), "scale and shift", "kept")
                    check_statistics(fate.name, {"scale": affine.scale})
                    norms.append(Norm(list(chain), fate))
                    break
    return norms


def uses_batch_statistics(node: ir.Node) -> bool:
    extra_outputs = any(value.name for value in node.outputs[1:])  # training, before opset 14
    computes_mean = op_type(required_input(node, 3).producer()) == "ReduceMean"
    return bool(attribute(node, "training_mode")) or extra_outputs or computes_mean


def as_affine(node: ir.Node | None) -> tuple[int, Affine] | None:
    """For a node that scales and shifts one input per channel: that input's index, and the map."""
    if node is not None and op_type(node) == "BatchNormalization":
        return 0, _batch_norm_affine(node)
    if node is None or op_type(node) not in ARITHMETIC:
        return None
    index = 1 if required_input(node).is_initializer() else 0
    shape, operand = required_input(node, index).shape, required_input(node, 1 - index)
    if shape is None or operand.const_value is None or not _is_per_channel(operand, shape):
        return None
    if (c := constant(operand)) is None or (node.op_type == "Div" and (index == 1 or not c.all())):
        return None
    match node.op_type:
        case "Add":
            return index, Affine.of(1.0, c, len(shape))
        case "Sub":
            return index, Affine.of(-1.0, c, len(shape)) if index else Affine.of(
                1.0, -c, len(shape)
            )
        case _:
            return index, Affine.of(c if node.op_type == "Mul" else 1 / c, 0.0, len(shape))


def _is_per_channel(operand: ir.Value, shape: ir.Shape) -> bool:
    assert operand.const_value is not None
    sizes = operand.const_value.shape.numpy()
    varying = [axis for axis in range(-len(sizes), 0) if sizes[axis] != 1]
    fits = len(sizes) <= len(shape) and all(shape[axis] == sizes[axis] for axis in varying)
    return fits and len(varying) <= 1


def _batch_norm_affine(node: ir.Node) -> Affine:
    if uses_batch_statistics(node):
        raise Inexact(f"{layer_name(node)} uses the batch's own statistics")
    if not attribute(node, "spatial", 1):
        raise Inexact("with spatial=0 it has statistics for each position, not for each channel")
    arrays = [a for a in map(constant, node.inputs[1:]) if a is not None and a.ndim == 1]
    if len(arrays) != 4:
        raise Inexact("its parameters are not constant vectors")
    weight, bias, mean, variance = arrays
    with np.errstate(divide="ignore", invalid="ignore"):  # caught when the result is rounded
        scale = weight / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        affine = Affine(scale, bias - mean * scale)
    shape = [1, -1] + [1] * (_rank(required_input(node)) - 2)
    return affine.rearranged(lambda vector: vector.reshape(shape))


def _rank(value: ir.Value) -> int:
    producer = value.producer()
    if value.shape is not None:
        return len(value.shape)
    if producer and op_type(producer) in ("Conv", "ConvTranspose", "Gemm"):
        weight_shape = required_input(producer, 1).shape
        if weight_shape is not None:
            return len(weight_shape)
    raise Inexact("the rank of its input is unknown")


def _chain_from(first: ir.Node) -> dict[ir.Node, Affine]:
    """The constant arithmetic that starts at `first` and stays in its module."""
    chain = {}
    node: ir.Node | None = first
    while node and op_type(node) in ARITHMETIC and module_of(node) == module_of(first):
        if (found := as_affine(node)) is None:
            break
        chain[node] = found[1]
        node = sole_reader(node.outputs[0])
    return chain
