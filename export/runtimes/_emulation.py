"""A GPU's 16-bit arithmetic on a CPU: each node runs in fp32, and its result is rounded.

ONNX Runtime has almost no bf16 kernels there. It runs fp16 nodes in fp32 and skips the roundings
between them, which hides an overflow.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..graph._nodes import (
    append_after,
    attribute,
    node_like,
    op_type,
    set_attributes,
)

_FP32 = ir.DataType.FLOAT


def emulate(model: ir.Model, narrow: ir.DataType) -> None:
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.ShapeInferencePass(strict_mode=False)(model)
    for graph in list(model.graphs()):
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype == narrow:
                value.const_value = ir.tensor(_widened(value.const_value), name=value.name)
                value.type = ir.TensorType(_FP32)
        for value in graph.inputs:
            if value.dtype == narrow:
                _widen(value)
        for node in list(graph):
            for name in "to", "dtype", "output_dtype":
                if attribute(node, name) == narrow:
                    set_attributes(node, **{name: int(_FP32)})
            if op_type(node) == "ConstantOfShape" and node.outputs[0].dtype == narrow:
                set_attributes(node, value=ir.tensor(_widened(attribute(node, "value"))))
            for value in (value for value in node.outputs if value.dtype == narrow):
                _widen(value)
                for dtype in (narrow, _FP32) if isinstance(value.type, ir.TensorType) else ():
                    cast = node_like(value, "Cast", [value], {"to": int(dtype)}, dtype)
                    append_after(value, cast)
                    value = cast.outputs[0]
    passes.NameFixPass()(model)


def _widened(tensor: ir.TensorProtocol) -> np.ndarray:
    return tensor.numpy().astype(np.float32)


def _widen(value: ir.Value) -> None:
    """A copy of a graph shares its types, so they are replaced and never changed."""
    is_sequence = isinstance(value.type, ir.SequenceType)
    value.type = ir.SequenceType(ir.TensorType(_FP32)) if is_sequence else ir.TensorType(_FP32)
