"""Brings a graph from an older exporter to the opset that a pass writes in."""

import onnx_ir as ir
from onnxscript import version_converter

from ..core._errors import explained


def raise_opset(model: ir.Model, opset: int, name: object) -> None:
    if model.opset_imports.get("", 0) < opset:
        with explained(f"Cannot bring {name} to opset {opset}", "Export it in that opset."):
            version_converter.convert_version(model, opset, fallback=True)
            if model.opset_imports[""] != opset:
                raise ValueError("ONNX has no rule for one of its operators")
    model.ir_version = max(model.ir_version, 10)
