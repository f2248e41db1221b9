"""Tries each way that torch has to turn a model into a graph."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core._errors import ExportError, explained
from ..load._inputs import Tensors, resized, with_batch
from ..load._memory import check_memory
from ..load._torch_model import Model, describe, inference_copy, run_model, runs
from ..report import TensorSpec
from ._axes import BATCH, Axes, dynamic_axes
from ._captured import Captured, place_of
from ._fake_quantisers import with_frozen_quantisers
from ._program import by_export, fixed_axis, from_program
from ._torchscript import by_scripting, by_tracing

_DEFORMABLE_OPSET = 19
_PER_SAMPLE = "The model returns outputs of their own for each sample, so the batch size is fixed."


def captures(
    model: Model,
    inputs: Tensors,
    static_batch: bool,
    dynamic: Sequence[str],
    opset: int,
    may_raise_opset: bool,
) -> Iterator[Captured]:
    """torch.export's graph, or else each of the others in turn, which parity must then judge.

    Raises ExportError if there is none.
    """
    if opset < _DEFORMABLE_OPSET and _is_deformable(model, inputs):
        if not may_raise_opset:
            raise ExportError(
                f"A deformable convolution needs --opset {_DEFORMABLE_OPSET} or later."
            )
        opset = _DEFORMABLE_OPSET
    if isinstance(model, torch.export.ExportedProgram):
        if dynamic or static_batch:
            raise ExportError(
                "A captured program keeps the dynamic axes that torch.export gave it."
            )
        yield from_program(model, list(inputs), _output_names(model, inputs), {}, opset)
        return
    axes, notes = dynamic_axes(inputs, not static_batch, dynamic), []
    batched = [name for name in inputs if axes[name].get(0) == BATCH]
    example = with_batch(inputs, batched, 2)  # torch.export takes a size of 1 for a constant
    check_memory(model, example)
    fix = " If the model takes only one batch size, use --static-batch." if batched else ""
    outputs = _output_names(model, example, fix)
    if batched and _has_outputs_for_each_sample(model, with_batch(inputs, batched, 1), outputs):
        axes, example, notes = dynamic_axes(inputs, False, dynamic), inputs, [_PER_SAMPLE]
        outputs = _output_names(model, example)

    refusals, found = [], False
    routes = [by_export, by_tracing, by_scripting]
    if _is_recurrent(model) and any(set(labels) - {0} for labels in axes.values()):
        routes = [by_tracing, by_export, by_scripting]  # torch.export spends minutes unrolling it
    for route in routes:
        try:
            # A copy that has never run: YOLOs, for one, keep the last input's size.
            captured = route(
                with_frozen_quantisers(inference_copy(model)), example, outputs, axes, opset
            )
        except ExportError as refusal:
            if route is by_export:
                _check_takes_other_sizes(model, example, axes)
            refusals.append(refusal)
            continue
        if refusals and routes[0] is by_export:
            captured.notes.append(f"{captured.route} stood in for torch.export. {refusals[0]}")
        captured.notes[:0], found = notes, True
        yield captured
        if route is by_export:
            return
    if not found:
        raise ExportError("\n".join(map(str, refusals[:2]))) from refusals[0]


def _is_deformable(model: Model, inputs: Tensors) -> bool:
    if "torchvision" not in sys.modules:
        return False
    check_memory(model, inputs)
    called = set()

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            called.add(getattr(func, "__name__", "").partition(".")[0])
            return func(*args, **(kwargs or {}))

    module = inference_copy(model)
    with Watcher():
        runs(module, inputs)
    return "deform_conv2d" in called


def _is_recurrent(model: Model) -> bool:
    return any(isinstance(layer, torch.nn.RNNBase) for layer in inference_copy(model).modules())


def _output_names(model: Model, inputs: Tensors, fix: str = "") -> list[str]:
    module = inference_copy(model)
    what = f"The model fails on the input {describe(inputs)}"
    with explained(what, f"Check the input's shape and type.{fix}"):
        return list(run_model(module, inputs))


def _has_outputs_for_each_sample(model: Model, one: Tensors, outputs: list[str]) -> bool:
    try:
        return len(outputs) % 2 == 0 and len(_output_names(model, one)) < len(outputs)
    except ExportError:
        return False


def _check_takes_other_sizes(model: Model, inputs: Tensors, axes: Axes) -> None:
    """No way of tracing can free an axis at which the model itself takes one size only."""
    module = inference_copy(model)
    specs = [
        TensorSpec(name, "", [axes[name].get(axis, size) for axis, size in enumerate(x.shape)])
        for name, x in inputs.items()
    ]
    for name, labels in axes.items():
        for axis, label in labels.items():
            size = inputs[name].shape[axis]
            for other in 2 * size, size + 1, size - 1:
                try:
                    run_model(module, resized(inputs, specs, label, other))
                    break
                except Exception as error:
                    place = place_of(error)
            else:
                raise ExportError(fixed_axis(name, axis, label, size, place))
