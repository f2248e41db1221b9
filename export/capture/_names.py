"""Gives a fresh graph the model's own names: for its inputs, outputs, axes and nodes."""

import re

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..core._errors import ExportError
from ..graph._marks import MODULE_KEY, module_of
from ._axes import BATCH, Axes


def name_interface(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    graph = model.graph
    passes.OutputFixPass()(model)
    if len(graph.inputs) != len(inputs) or len(graph.outputs) != len(outputs):
        raise ExportError(
            f"The traced model has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, "
            f"not {len(inputs)} and {len(outputs)}. It must take and return only tensors, and "
            "change neither its inputs nor its buffers."
        )
    names = inputs + [f"{name}_out" if name in inputs else name for name in outputs]
    for name, value in ir.convenience.create_value_mapping(graph).items():
        if name in names:
            value.name = f"{name}.inner"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name


def name_axes(model: ir.Model, axes: Axes) -> dict[str, str]:
    """Returns the name that each of the tracer's symbols got."""
    labels: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value and not size.value.isdigit():
                default = f"{value.name}_{axis}" if axis else BATCH
                labels.setdefault(size.value, axes.get(value.name or "", {}).get(axis, default))

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        if size.value.isdigit():  # a symbol that tracing found to be constant
            return int(size.value)
        return labels.get(size.value) or re.sub(
            r"\w+", lambda s: labels.get(s[0], s[0]), size.value
        )

    for value in (*model.graph.inputs, *(v for n in model.graph.all_nodes() for v in n.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))
    return labels


def note_modules(model: ir.Model) -> None:
    """Keeps each node's module. torch's own notes, with paths of this machine, go."""
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        module = module_of(node)
        node.metadata_props.clear()
        if module:
            node.metadata_props[MODULE_KEY] = module
