"""Concat. Backward, each part takes its slice. Forward, the other parts get the identity."""

from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import attribute, required_input
from ._affine import Affine, Inexact
from ._layout import dims
from ._plan import Plan


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    axis = attribute(node, "axis") % affine.scale.ndim
    borders = _borders(node, axis) if axis in affine.axes else None
    for index in range(len(node.inputs)):
        part = affine
        if borders is not None:
            own = np.arange(borders[index], borders[index + 1])
            part = affine.rearranged(partial(np.take, indices=own, axis=axis))
        plan.push_back(required_input(node, index), part)


def forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    axis = attribute(node, "axis") % affine.scale.ndim
    borders = _borders(node, axis)
    shape = list(affine.scale.shape)
    shape[axis] = borders[-1]
    whole = Affine(np.ones(shape), np.zeros(shape))
    own = (slice(None),) * axis + (slice(borders[index], borders[index + 1]),)
    whole.scale[own], whole.shift[own] = affine.scale, affine.shift
    plan.push_forward(node.outputs[0], whole)


def _borders(node: ir.Node, axis: int) -> list[int]:
    borders = [0]
    for index in range(len(node.inputs)):
        size = dims(required_input(node, index), node)[axis]
        if not isinstance(size, int):
            raise Inexact(f"{layer_name(node)} joins parts of dynamic size")
        borders.append(borders[-1] + size)
    return borders
