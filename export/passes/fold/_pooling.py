"""Pooling within channels: pool(s x + t) = s pool(x) + t.

For a maximum that needs s >= 0. For a mean it needs that no padded zero is counted.
"""

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import attribute, optional_input, padding, required_input
from ._affine import Affine, Inexact
from ._layout import dims
from ._plan import Plan


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    axes = _pooled_axes(node)
    if not attribute(node, "keepdims", 1):
        affine = affine.rearranged(lambda array: np.expand_dims(array, axes))
    _check(node, axes, affine)
    plan.push_back(required_input(node), affine)


def forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    axes = _pooled_axes(node)
    _check(node, axes, affine)
    if not attribute(node, "keepdims", 1):
        affine = affine.rearranged(lambda array: array.squeeze(axes))
    plan.push_forward(node.outputs[0], affine)


def _pooled_axes(node: ir.Node) -> tuple[int, ...]:
    rank = len(dims(required_input(node), node))
    if not node.op_type.startswith("Reduce"):
        return tuple(range(2, rank))
    axes, given = attribute(node, "axes"), optional_input(node, 1)
    if given is not None and given.const_value is not None:
        axes = given.const_value.numpy().tolist()
    if not axes:
        raise Inexact(f"{layer_name(node)} does not name the axes that it pools")
    return tuple(axis % rank for axis in axes)


def _check(node: ir.Node, axes: tuple[int, ...], affine: Affine) -> None:
    name = layer_name(node)
    if set(axes) & set(affine.axes):
        raise Inexact(f"{name} pools across its channels")
    if "Max" in node.op_type and (affine.scale < 0).any():
        raise Inexact(f"a negative scale would turn the maximum in {name} into a minimum")
    if any(value.name for value in node.outputs[1:]):
        raise Inexact(f"{name} also returns indices")
    if attribute(node, "count_include_pad") and affine.shift.any():
        pads = padding(node, attribute(node, "kernel_shape"))
        if pads is None or pads.any() or attribute(node, "ceil_mode"):
            raise Inexact(f"{name} counts padded zeros, which its shift would change")
