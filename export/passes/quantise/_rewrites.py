"""Keeps ONNX Runtime's default rewrites from harming a quantised graph.

It takes whatever lies between a DQ and a Q for an integer kernel. It rounds a float bias there to
multiples of (input step * weight step), in the steps' own type, where fp16 overflows. It rounds a
float weight with one step for all channels. Some kernels take no fp16 steps, and those for x86
overflow on the codes that TensorRT gets.

A Sum of one term on the way stops that. ONNX Runtime keeps it, unlike an Identity, and TensorRT
drops it: TensorRT-RTX builds the same kernels with and without.
"""

import onnx_ir as ir

from ...graph._marks import MODULE_KEY, layer_name
from ...graph._nodes import node_like, op_type, optional_input, required_input
from ...graph._terms import read_terms

# It looks through these for the Q, or moves the Q up past them.
_ON_THE_WAY = ("Relu", "Clip", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def keep_from_rewrites(model: ir.Model) -> None:
    target = read_terms(model).target
    for node in [node for node in model.graph if op_type(node) == "QuantizeLinear"]:
        x, codes = required_input(node), node.outputs[0].dtype
        is_fp8 = codes is not None and codes.is_floating_point()
        for_gpu = target == "tensorrt" or x.dtype == ir.DataType.FLOAT16 or is_fp8
        source = _reader_of_dq(x)
        if source and (for_gpu or (target and _has_float_weight(source))):
            _set_apart(node, 0)
    for node in [node for node in model.graph if op_type(node) in ("MatMul", "Gemm")]:
        weight = required_input(node, 1)
        is_rounded = (
            op_type(weight.producer()) == "DequantizeLinear" and weight.dtype == ir.DataType.FLOAT
        )
        if is_rounded and target == "tensorrt":  # these have kernels that need no Q
            _set_apart(node, 1)


def _set_apart(node: ir.Node, index: int) -> None:
    assert node.graph is not None
    copy = node_like(value := required_input(node, index), "Sum", [value])
    copy.metadata_props[MODULE_KEY] = layer_name(node)
    node.graph.insert_before(node, copy)
    node.replace_input_with(index, copy.outputs[0])


def _reader_of_dq(value: ir.Value) -> ir.Node | None:
    """The node that makes the value, if its own first input is dequantised."""
    while (node := value.producer()) and (first := optional_input(node, 0)):
        if op_type(node) == "Sum":
            return None
        if op_type(first.producer()) == "DequantizeLinear":
            return node
        if op_type(node) not in _ON_THE_WAY:
            return None
        value = first
    return None


def _has_float_weight(node: ir.Node) -> bool:
    is_layer = op_type(node) in ("Conv", "ConvTranspose", "Gemm")
    return is_layer and required_input(node, 1).const_value is not None
