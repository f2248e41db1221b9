"""From PyTorch to an ONNX graph that is not yet optimised, with its layers marked."""

import contextlib
import io
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from ..core._errors import ExportError, explained, summary
from ..graph._marks import MODULE_KEY, module_of, write_marks
from ..load._inputs import Tensors, call_arguments, with_batch
from ..load._memory import check_memory
from ..load._torch_model import describe, run_model
from ._layers import module_outputs

Axes = dict[str, dict[int, str]]  # for each input, the names of its dynamic axes
BATCH = "batch"
_IMAGE_AXES = {"depth": -3, "height": -2, "width": -1}


def dynamic_axes(inputs: Tensors, batch: bool, others: Sequence[str]) -> Axes:
    """Inputs as long as the first share its batch. `others` are like "height" or "ids:1=len"."""
    axes: Axes = {name: {} for name in inputs}
    sizes = [x.shape[:1] for x in inputs.values() if x.ndim]
    for name, x in inputs.items():
        if batch and x.ndim and x.shape[:1] == sizes[0]:
            axes[name][0] = BATCH
    texts = [others] if isinstance(others, str) else others
    for text in (part.strip() for part in ",".join(texts).split(",") if part):
        if text in _IMAGE_AXES:
            axis, label = _IMAGE_AXES[text], text
            names = [name for name, x in inputs.items() if x.ndim >= max(4, 2 - axis)]
        elif found := re.fullmatch(r"(?:(.+):)?(-?\d+)=([A-Za-z_]\w*)", text):
            axis, label = int(found[2]), found[3]
            names = [name for name, x in inputs.items() if -x.ndim <= axis < x.ndim]
            names = [name for name in names if found[1] in (None, name)]
        else:
            raise ExportError(
                f"Cannot read the dynamic axis {text!r}. Write height, width, depth, or "
                "[INPUT:]AXIS=NAME, like tokens:1=length."
            )
        if not names:
            raise ExportError(f"No input has the dynamic axis {text!r}: {describe(inputs)}.")
        for name in names:
            axes[name][axis % inputs[name].ndim] = label
    sizes_by_label = defaultdict(set)
    for name, labels in axes.items():
        for axis, label in labels.items():
            sizes_by_label[label].add(inputs[name].shape[axis])
    for label, seen in sizes_by_label.items():
        if len(seen) > 1 or (seen == {1} and label != BATCH):
            raise ExportError(
                f"The dynamic axis {label} needs one size above 1 in the example: "
                f"{describe(inputs)}. Name axes that differ one by one, as INPUT:AXIS=NAME."
            )
    return axes


def capture(module: torch.nn.Module, inputs: Tensors, axes: Axes, opset: int) -> ir.Model:
    batched = [name for name in inputs if axes[name].get(0) == BATCH]
    inputs = with_batch(inputs, batched, 2)  # torch.export takes a size of 1 for a constant
    check_memory(module, inputs)
    fix = " If the model takes only one batch size, use --static-batch." if batched else ""
    outputs = output_names(module, inputs, fix)

    args, kwargs = call_arguments(module, {name: x.clone() for name, x in inputs.items()})
    shapes = torch.export.ShapesCollection()
    for name, x in zip(inputs, (*args, *kwargs.values()), strict=True):
        shapes[x] = dict.fromkeys(axes[name], torch.export.Dim.AUTO)
    with _quiet(), _explained_briefly("torch.export cannot trace the model"), torch.no_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    model = convert(program, list(inputs), outputs, axes, opset)
    for value, name in zip(model.graph.inputs, inputs, strict=True):
        for axis, label in axes[name].items():
            if value.shape is not None and value.shape.is_static(axis):
                fix = "Use --static-batch" if label == BATCH else "Leave it out of --dynamic"
                raise ExportError(
                    f"The model's code fixes axis {axis} ({label}) of {name} at "
                    f"{value.shape[axis]}. {fix}, or remove the fixed size from the code."
                )
    return model


def output_names(module: torch.nn.Module, inputs: Tensors, fix: str = "") -> list[str]:
    what = f"The model fails on the input {describe(inputs)}"
    with explained(what, f"Check the input's shape and type.{fix}"):
        return list(run_model(module, inputs))


def convert(
    program: torch.export.ExportedProgram,
    inputs: list[str],
    outputs: list[str],
    axes: Axes,
    opset: int,
) -> ir.Model:
    with _quiet(), _explained_briefly("torch.onnx cannot convert the model"):
        converted = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert converted is not None and converted.exported_program is not None
    model = converted.model
    if model.opset_imports[""] != opset:
        raise ExportError(f"torch.onnx cannot convert the model to opset {opset}. Choose another.")
    values = ir.convenience.create_value_mapping(model.graph)
    marks = [
        (values[mark.value], mark)
        for mark in module_outputs(converted.exported_program.graph)
        if mark.value in values
    ]
    _name_interface(model, inputs, outputs)
    _name_axes(model, axes)
    _note_modules(model)
    write_marks(model, [replace(mark, value=value.name or "") for value, mark in marks])
    return model


def _name_interface(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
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


def _name_axes(model: ir.Model, axes: Axes) -> None:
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


def _note_modules(model: ir.Model) -> None:
    """Keeps each node's module. torch's own notes, with paths of this machine, go."""
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        module = module_of(node)
        node.metadata_props.clear()
        if module:
            node.metadata_props[MODULE_KEY] = module


@contextlib.contextmanager
def _explained_briefly(what: str) -> Iterator[None]:
    """The exporters wrap the cause in pages of general advice."""
    try:
        yield
    except Exception as error:
        cause: Any = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise ExportError(f"{what}: {summary(cause)}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
