"""Holds an artifact against the model that it came from: outputs first, then layer by layer."""

import math
from functools import partial

import numpy as np

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._marks import Mark, folded_before, read_marks
from ..load._inputs import Tensors, as_feeds
from ..load._torch_model import Model, describe
from ..report import Comparison, ParityReport
from ..runtimes._backend import Arrays, Backend, CannotRunHere
from ..runtimes._onnxruntime import OnnxRuntime
from ._batches import batches_for, resized_batches
from ._compare import compare_output, error_of, joined, magnitude, tolerance_for
from ._guess import guess_marks
from ._reference import Reference

_TELLS_LITTLE = 0.25


def judge(
    model: Model, runtime: Backend, data: Tensors, tolerance: float | None, report: ParityReport
) -> None:
    batches = batches_for(runtime.inputs, data, runtime.ranges)
    with step("Comparing outputs") as done:
        reference = Reference(model, runtime.precision, batches[0])
        smallest = min(batches, key=lambda batch: sum(x.numel() for x in batch.values()))
        batches += resized_batches(runtime, smallest, reference.runs)
        expected, rough, actual = [], [], []
        for batch in batches:
            expected.append(reference.outputs(batch))
            rough.append(reference.rough_outputs(batch))
            actual.append(_run(runtime, batch, list(expected[-1]), report))
            done(len(actual) / len(batches))

    for name in expected[0]:
        wanted = [outputs[name] for outputs in expected]
        limit = tolerance
        if limit is None:
            limit = _derived_tolerance(name, [outputs[name] for outputs in rough], wanted, runtime)
        results = [outputs.get(name) for outputs in actual]
        report.outputs.append(compare_output(name, results, wanted, limit))

    wrong = [output.name for output in report.outputs if not output.passed]
    worst = _worst_batch(actual, expected) if wrong else 0
    if actual[worst]:
        with step("Comparing layers"):
            marks = _marks(reference, runtime, batches[worst], may_guess=bool(wrong))
            report.layers = _compare_layers(reference, runtime, marks, batches[worst], tolerance)
    if replayed := runtime.replay(model, batches[worst], partial(_replay_limit, tolerance)):
        names = {layer.name for layer in replayed if not layer.passed}
        report.layers = replayed + [x for x in report.layers if not (x.passed or x.name in names)]
    diverged = [layer.name for layer in report.layers if not layer.passed]
    if wrong or (diverged and tolerance is None) or not all(layer.passed for layer in replayed):
        report.first_divergence = (diverged + wrong)[0]
    else:
        report.status = "passed"
    report.precision = runtime.precision
    report.reference = f"PyTorch {str(reference.dtype).removeprefix('torch.')}"
    report.input_shapes = list(dict.fromkeys(map(describe, batches)))
    report.samples = sum(len(np.atleast_1d(next(iter(batch.values())))) for batch in batches)
    report.notes = list(dict.fromkeys(report.notes + reference.notes + runtime.notes))


def _replay_limit(tolerance: float | None, precision: str, values: int) -> float:
    """A replayed layer's reference starts from the same rounded input: its own error is nil."""
    return tolerance_for(0, precision, values) if tolerance is None else tolerance


def _derived_tolerance(
    name: str, rough: list[np.ndarray], wanted: list[np.ndarray], runtime: Backend
) -> float:
    own_error = error_of(joined(rough), joined(wanted))
    values = sum(array.size for array in wanted)
    limit = tolerance_for(own_error if own_error < math.inf else 0, runtime.precision, values)
    if limit > _TELLS_LITTLE:
        runtime.notes.append(
            f"PyTorch's own {runtime.precision} error in {name} is {own_error:.0%}, so this check "
            "proves little. Try real inputs, or a higher precision."
        )
    return limit


def _marks(reference: Reference, runtime: Backend, batch: Tensors, may_guess: bool) -> list[Mark]:
    marks = read_marks(runtime.graph) if runtime.graph else []
    modules = dict(reference.module.named_modules(remove_duplicate=False))
    if marks and not any(mark.module in modules for mark in marks):
        runtime.notes.append("The file names other layers than the model has.")
        marks = []
    if may_guess and not marks and isinstance(runtime, OnnxRuntime):
        runtime.notes.append("The file's layers were matched to the model's by value.")
        return guess_marks(reference, runtime, batch)
    return marks


def _run(runtime: Backend, batch: Tensors, names: list[str], report: ParityReport) -> Arrays:
    """The artifact's outputs under the model's names: by name if it can be, or else in order."""
    try:
        results = runtime.run(as_feeds(batch))
    except CannotRunHere:
        raise
    except ExportError as error:  # the model takes this batch, so the artifact is at fault
        report.notes.append(str(error))
        return {}
    by_name = {name: results[name] for name in names if name in results}
    spare = [name for name in runtime.outputs if name not in by_name]
    unnamed = [name for name in names if name not in by_name]
    by_name.update((name, results[other]) for name, other in zip(unnamed, spare, strict=False))
    if len(runtime.outputs) > len(names):
        report.notes.append("The artifact has more outputs than the model. Those are unchecked.")
    return by_name


def _worst_batch(actual: list[Arrays], expected: list[dict[str, np.ndarray]]) -> int:
    errors = [
        max((error_of(results[name], wanted[name]) for name in results), default=-1)
        for results, wanted in zip(actual, expected, strict=True)
    ]
    return int(np.argmax(errors))


def _compare_layers(
    reference: Reference,
    runtime: Backend,
    marks: list[Mark],
    batch: Tensors,
    tolerance: float | None,
) -> list[Comparison]:
    expected, own_errors = reference.layers(batch, marks) if marks else ({}, {})
    if not expected or runtime.graph is None:
        return []
    differences = runtime.layer_errors(as_feeds(batch), expected)
    folded = folded_before(runtime.graph, marks)
    layers = []
    for mark in (mark for mark in marks if mark.value in differences):
        wanted = expected[mark.value]
        own = tolerance_for(own_errors[mark.value], runtime.precision, wanted.size)
        layer = Comparison(mark.module, None, own if tolerance is None else tolerance)
        layer.folded = [name for name in folded[mark.value] if name != mark.module]
        if math.isfinite(differences[mark.value]):
            layer.error = differences[mark.value] / magnitude(wanted)
        else:
            layer.problem = "not finite, or of another shape"
        layers.append(layer)
    return layers
