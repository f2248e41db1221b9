"""Convolutions of any rank and grouping.

Backward: s * (W * x + b) + t = (s W) * x + (s b + t), with s along the output channels.
Forward:  W * (s x + t) + b = (W s) * x + (W t + b), with s along the input channels. Padding
would now add zeros where it used to add zeros after the shift, so the conv must not pad.
"""

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import attribute, padding
from . import _rounded_weight
from ._affine import Affine, Inexact
from ._plan import Plan
from ._weights import bias_of, weight_of


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    if _rounded_weight.has_rounded_weight(node):
        return _rounded_weight.backward(plan, node, affine)
    weight, bias = scaled_outputs(node, affine)
    plan.set_weight(node, weight)
    plan.set_bias(node, bias)


def scaled_outputs(node: ir.Node, affine: Affine) -> tuple[np.ndarray, np.ndarray]:
    weight, groups = weight_of(node), attribute(node, "group", 1)
    transposed = node.op_type == "ConvTranspose"  # its weight is (in, out / groups, ...)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    scale, shift = affine.along(1, channels, layer_name(node))
    factors = scale.reshape((groups, 1, -1, 1) if transposed else (groups, -1, 1, 1))
    scaled = _by_group(weight, groups) * factors
    return scaled.reshape(weight.shape), scale * bias_of(node, channels) + shift


def forward(plan: Plan, node: ir.Node, index: int, affine: Affine) -> None:
    weight, groups = weight_of(node), attribute(node, "group", 1)
    scale, shift = affine.along(1, weight.shape[1] * groups, layer_name(node))
    pads = padding(node, weight.shape[2:])
    if shift.any() and (pads is None or pads.any()):
        raise Inexact(f"{layer_name(node)} pads with zeros, which its shift would change")
    grouped = _by_group(weight, groups)
    extra_bias = np.einsum("goik,gi->go", grouped, shift.reshape(groups, -1)).ravel()
    plan.set_weight(node, (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape))
    plan.set_bias(node, bias_of(node, len(weight)) + extra_bias)


def _by_group(weight: np.ndarray, groups: int) -> np.ndarray:
    return weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
