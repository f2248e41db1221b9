"""A sum of layers: s (a + b) + t = (s a + t) + s b."""

import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import required_input
from ._affine import Affine, Inexact
from ._layout import dims
from ._plan import Plan


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    for index in range(len(node.inputs)):
        term = required_input(node, index)
        shape = dims(term, node)
        if len(shape) != affine.scale.ndim or any(
            shape[axis] != affine.scale.shape[axis] for axis in affine.axes
        ):
            raise Inexact(f"{layer_name(node)} broadcasts a term over its channels")
        plan.push_back(term, affine.without_shift() if index else affine)
