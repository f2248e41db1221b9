"""What a quantised graph would be in fp16, to compare the sizes of their engines."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..graph._nodes import add_initializer, op_type, required_input
from ..graph._specs import precision_of
from ..passes._precision import lower_precision
from ..passes.quantise._equalise import is_equalising
from ..passes.quantise._layers import products


def in_fp16(model: ir.Model) -> ir.Model:
    """A copy with the same layers. Its weights have the right shapes, but other values."""
    copy = model.clone()
    for node in list(copy.graph):
        if source := _stand_in(node):
            for reader, index in list(node.outputs[0].uses()):
                reader.replace_input_with(index, source)
    passes.RemoveUnusedNodesPass()(copy)
    if precision_of(copy) == "fp32":
        lower_precision(copy, "fp16", {}, False, False)
    return copy


def least_bytes(model: ir.Model) -> int:
    """Of the engine of an fp16 graph: the weights of its layers."""
    weights = {v for node in products(model) for v in node.inputs if v}
    return sum(v.const_value.nbytes for v in weights if v.const_value is not None)


def _stand_in(node: ir.Node) -> ir.Value | None:
    """For the result of a node that only quantising adds."""
    if is_equalising(node) or (op_type(node) == "Sum" and len(node.inputs) == 1):
        return node.inputs[0]
    if op_type(node) != "DequantizeLinear":
        return None
    codes, steps = (required_input(node, index) for index in (0, 1))
    if (quantise := codes.producer()) and op_type(quantise) == "QuantizeLinear":
        return quantise.inputs[0]
    if codes.const_value is None or steps.const_value is None or node.graph is None:
        return None
    weight = codes.const_value.numpy().astype(np.float32) * steps.const_value.numpy().max()
    return add_initializer(
        node.graph, f"{codes.name}.float", weight.astype(steps.const_value.dtype.numpy())
    )
