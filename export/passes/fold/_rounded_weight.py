"""A conv whose weight comes out of a DequantizeLinear, as after quantisation-aware training.

s * (step * codes) = (|s| step) * (sign(s) codes), so the scale goes into each channel's step, and
the codes that training chose stay as they are but for their sign.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph._marks import layer_name
from ...graph._nodes import add_initializer, attribute, op_type, optional_input, required_input
from ._affine import Affine, Inexact
from ._plan import Plan
from ._weights import bias_of, constant


def has_rounded_weight(node: ir.Node) -> bool:
    return op_type(required_input(node, 1).producer()) == "DequantizeLinear"


def backward(plan: Plan, node: ir.Node, affine: Affine) -> None:
    dequantise = required_input(node, 1).producer()
    assert dequantise is not None
    refusal = Inexact(f"the weight of {layer_name(node)} is not plain symmetric int8")
    steps = _steps(dequantise)
    codes = None if steps is None else _codes(required_input(dequantise))
    if steps is None or codes is None or node.op_type != "Conv":
        raise refusal
    scale, shift = affine.along(1, len(codes), layer_name(node))
    codes = codes * np.sign(scale).reshape(-1, *[1] * (codes.ndim - 1))
    if codes.max() > 127:
        raise Inexact(
            f"its negative scale would turn a code of -128 in {layer_name(node)} into 128"
        )
    dtype = required_input(dequantise, 1).dtype
    assert dtype is not None
    steps = (steps * np.where(scale, np.abs(scale), 1)).astype(dtype.numpy())
    if not (np.isfinite(steps) & (steps > 0)).all():
        raise Inexact(f"the folded steps of {layer_name(node)} would not fit {steps.dtype}")
    plan.layers.append(node)
    plan.edits.append(partial(_store, node, codes.astype(np.int8), steps))
    plan.set_bias(node, scale * bias_of(node, len(codes)) + shift)


def _steps(node: ir.Node) -> np.ndarray | None:
    """Those of a Q or DQ to int8 with no offset: one for all, or one for each output channel."""
    steps, zero = constant(node.inputs[1]), optional_input(node, 2)
    if zero is not None and (zero.const_value is None or zero.const_value.numpy().any()):
        return None
    if steps is None or steps.ndim > 1 or (steps.size > 1 and attribute(node, "axis", 1) != 0):
        return None
    return steps


def _codes(value: ir.Value) -> np.ndarray | None:
    if value.const_value is not None:
        return (
            value.const_value.numpy().astype(np.float64)
            if value.dtype == ir.DataType.INT8
            else None
        )
    quantise = value.producer()
    if quantise is None or op_type(quantise) != "QuantizeLinear":
        return None
    weight, steps, zero = (
        constant(quantise.inputs[0]),
        _steps(quantise),
        optional_input(quantise, 2),
    )
    if weight is None or steps is None or zero is None or zero.dtype != ir.DataType.INT8:
        return None
    steps = steps.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
    return np.clip(np.rint(weight.astype(np.float32) / steps), -128, 127).astype(np.float64)


def _store(node: ir.Node, codes: np.ndarray, steps: np.ndarray) -> None:
    """A new DQ, as other layers may share the old one."""
    assert node.graph is not None
    name, old = f"{layer_name(node)}.weight", required_input(node, 1)
    arrays = {"q": codes, "step": steps, "zero": np.zeros(len(steps), np.int8)}
    inputs = [add_initializer(node.graph, f"{name}.{role}", x) for role, x in arrays.items()]
    weight = ir.val(f"{inputs[0].name}.dq", old.dtype, ir.Shape(codes.shape))
    dequantise = ir.node(
        "DequantizeLinear", inputs, {"axis": 0}, outputs=[weight], name=weight.name
    )
    node.graph.insert_before(node, dequantise)
    node.replace_input_with(1, weight)
