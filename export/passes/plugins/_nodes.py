"""Plugins as ONNX nodes. TensorRT's parser finds a plugin by the node's type."""

from collections.abc import Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from trt_plugins import _fields
from trt_plugins._plugin import Plugin, fields_of

from ...core._errors import ExportError, explained
from ...graph._nodes import attribute

DOMAIN = "trainops"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
P = TypeVar("P", bound=Plugin)


def plugin_node(
    model: ir.Model,
    settings: Plugin,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    name: str | None,
) -> ir.Node:
    """A node for `model`, which the caller puts in its place."""
    model.opset_imports[DOMAIN] = 1
    fields: dict[str, Any] = {"version": _fields.VERSION, **fields_of(settings)}
    return ir.node(settings.name, inputs, fields, domain=DOMAIN, outputs=outputs, name=name)


def is_plugin(node: ir.Node, kind: type[Plugin]) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, kind.name)


def settings_of(node: ir.Node, kind: type[P]) -> P:
    with explained(f"The plugin node {node.name!r} cannot be read"):
        if attribute(node, "version", 1) > _fields.VERSION:
            raise ExportError(f"A newer trainops wrote the node {node.name!r}. Upgrade trainops.")
        return kind(**{name: attribute(node, name, v) for name, v in fields_of(kind).items()})
