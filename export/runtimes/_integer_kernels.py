"""Reads from ONNX Runtime's optimised graph which layers it multiplies in integers on a CPU."""

import re

import onnx
import onnx_ir as ir

from ..core._files import scratch_folder
from ._onnxruntime import served_session

_INTEGER = ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "MatMulIntegerToFloat")


def in_integer_kernels(model: ir.Model, layers: list[ir.Node]) -> set[ir.Node]:
    """A kernel's name holds that of the node which it replaces."""
    copy = model.clone()
    twins = dict(zip(model.graph, copy.graph, strict=True))
    for number, node in enumerate(layers):
        twins[node].name = f"<layer {number}>"
    with scratch_folder() as folder:
        served_session(copy, optimised_to := folder / "optimised.onnx")
        graph = onnx.load(optimised_to, load_external_data=False).graph
    names = " ".join(node.name for node in graph.node if node.op_type in _INTEGER)
    return {layers[int(number)] for number in re.findall(r"<layer (\d+)>", names)}
