"""Gemm, and MatMul with a constant matrix on the right. The channels lie on the last axis.

Backward: s * (x W + b) + t = x (W s) + (s b + t).
Forward:  (s x + t) W + b = x (s W) + (t W + b).
"""

import numpy as np
import onnx_ir as ir

from ...graph._marks import MODULE_KEY, layer_name
from ...graph._nodes import append_after, attribute, node_like, op_type, set_attributes, sole_reader
from ._affine import Affine, Inexact
from ._norms import as_affine
from ._plan import Plan
from ._weights import bias_of, rounded, store, weight_of


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    weight, bias = _read(node)
    scale, shift = affine.along(-1, weight.shape[1], layer_name(node))
    _write(plan, node, weight * scale, bias * scale + shift)


def forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    weight, bias = _read(node)
    axis = 0 if attribute(node, "transA") else -1
    scale, shift = affine.along(axis, weight.shape[0], layer_name(node))
    bias = bias + shift @ weight
    add = sole_reader(node.outputs[0])
    if node.op_type == "MatMul" and op_type(add) == "Add" and (found := as_affine(add)):
        assert add is not None
        plan.changed.append(node.outputs[0])
        merged = found[1].shift + bias
        plan.set_input(add, 1 - found[0], merged.ravel() if merged.size == bias.size else merged)
        bias = np.zeros_like(bias)
    _write(plan, node, weight * scale[:, None], bias)


def _read(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """W as (inputs, outputs), and b, with Gemm's factors multiplied in."""
    weight = weight_of(node)
    if weight.ndim != 2:
        raise Inexact(f"the weight of {layer_name(node)} is not a matrix")
    weight = attribute(node, "alpha", 1.0) * (weight.T if attribute(node, "transB") else weight)
    return weight, attribute(node, "beta", 1.0) * bias_of(node, weight.shape[1])


def _write(plan: Plan, node: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
    plan.set_weight(node, weight.T if attribute(node, "transB") else weight)
    if node.op_type == "Gemm":
        plan.set_bias(node, bias)
        plan.edits.append(lambda: set_attributes(node, alpha=1.0, beta=1.0))
    elif bias.any():
        array = rounded(bias, node)
        plan.edits.append(lambda: _append_bias(node, bias, array))


def _append_bias(matmul: ir.Node, exact: np.ndarray, array: np.ndarray) -> None:
    add = node_like(matmul.outputs[0], "Add", [matmul.outputs[0]])
    add.metadata_props[MODULE_KEY] = layer_name(matmul)
    append_after(matmul.outputs[0], add)
    store(add, 1, exact, array)
