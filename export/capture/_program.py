"""The first way to a graph: torch.export, which also tells what it assumed of the sizes."""

from dataclasses import replace

import onnx_ir as ir
import torch

from trainops.runtime._torch_private import size_guards

from ..core._errors import ExportError
from ..graph._marks import write_marks
from ..load._inputs import Tensors, call_arguments
from . import _attention, _resampling
from ._assumptions import assumptions_of, examples_of
from ._axes import BATCH, Axes
from ._captured import Captured, explained_briefly, is_models_code, place_text, quiet
from ._layers import module_outputs
from ._names import name_axes, name_interface, note_modules


def by_export(
    module: torch.nn.Module, inputs: Tensors, outputs: list[str], axes: Axes, opset: int
) -> Captured:
    args, kwargs = call_arguments(module, {name: x.clone() for name, x in inputs.items()})
    shapes = torch.export.ShapesCollection()
    for name, x in zip(inputs, (*args, *kwargs.values()), strict=True):
        shapes[x] = dict.fromkeys(axes[name], torch.export.Dim.AUTO)
    with quiet(), explained_briefly("torch.export cannot trace the model"), torch.no_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    _check_dynamic(program, list(inputs), axes)
    return from_program(program, list(inputs), outputs, axes, opset)


def from_program(
    program: torch.export.ExportedProgram,
    inputs: list[str],
    outputs: list[str],
    axes: Axes,
    opset: int,
) -> Captured:
    with quiet(), explained_briefly("torch.onnx cannot convert the model", program.graph):
        converted = torch.onnx.export(
            program,
            opset_version=opset,
            optimize=False,
            verbose=False,
            custom_translation_table=_attention.translations() | _resampling.translations(),
        )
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
    name_interface(model, inputs, outputs)
    labels = name_axes(model, axes)
    note_modules(model)
    write_marks(model, [replace(mark, value=value.name or "") for value, mark in marks])
    for value in model.graph.inputs:
        for axis, label in axes.get(value.name or "", {}).items():
            if value.shape is not None and isinstance(size := value.shape[axis], int):
                raise ExportError(fixed_axis(value.name or "", axis, label, size, ""))
    return Captured(model, "torch.export", assumptions_of(program, labels, is_given=not axes))


def fixed_axis(name: str, axis: int, label: str, size: int, place: str) -> str:
    fix = "Use --static-batch" if label == BATCH else "Leave it out of --dynamic"
    return (
        f"The model's code fixes axis {axis} ({label}) of {name} at {size}. {fix}, or remove the "
        f"fixed size from the code{place and ' at '}{place}."
    )


def _check_dynamic(program: torch.export.ExportedProgram, inputs: list[str], axes: Axes) -> None:
    """Before the conversion, which takes longer than the tracing."""
    examples = examples_of(program)
    for name, example in zip(inputs, examples, strict=False):
        for axis, label in axes[name].items():
            if str(size := example.shape[axis]).isdigit():
                guards = reversed(size_guards(examples[0]))
                own = [(f, n) for rule, f, n in guards if "==" in rule and is_models_code(f)]
                place = place_text(*own[0]) if own else ""
                raise ExportError(fixed_axis(name, axis, label, int(size), place))
