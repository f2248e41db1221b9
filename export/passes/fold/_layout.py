"""Nodes that only move values: the scale and shift move with them."""

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import attribute, required_input
from ._affine import Affine, Dims, Inexact
from ._plan import Plan


def reshape_backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    source = required_input(node)
    plan.push_back(source, affine.reshaped(dims(node.outputs[0], node), dims(source, node)))


def reshape_forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    source, result = required_input(node), node.outputs[0]
    plan.push_forward(result, affine.reshaped(dims(source, node), dims(result, node)))


def transpose_backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    order = attribute(node, "perm")
    inverse = None if order is None else np.argsort(order)
    plan.push_back(required_input(node), affine.rearranged(lambda a: a.transpose(inverse)))


def transpose_forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    order = attribute(node, "perm")
    plan.push_forward(node.outputs[0], affine.rearranged(lambda a: a.transpose(order)))


def dims(value: ir.Value, node: ir.Node) -> Dims:
    if value.shape is None:
        raise Inexact(f"the shapes around {layer_name(node)} are unknown")
    return value.shape.dims
