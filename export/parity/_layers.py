"""Compares the values inside an artifact with the results of the model's modules."""

import math

from ..graph._flow import after_selection
from ..graph._marks import Mark, folded_before, read_marks
from ..load._inputs import Tensors, as_feeds
from ..report import Comparison
from ..runtimes._backend import Backend
from ..runtimes._onnxruntime import OnnxRuntime
from ._guess import guess_marks
from ._reference import Reference
from ._rounded import compare_rounded_layers
from ._tolerance import margin_for, tolerance_for


def marks_of(reference: Reference, runtime: Backend, batch: Tensors, may_guess: bool) -> list[Mark]:
    if runtime.graph is None:
        return []
    marks = read_marks(runtime.graph)
    modules = dict(reference.module.named_modules(remove_duplicate=False))
    if marks and not any(mark.module in modules for mark in marks):
        runtime.notes.append("The file names other layers than the model has.")
        marks = []
    if may_guess and not marks and isinstance(runtime, OnnxRuntime):
        runtime.notes.append("The file's layers were matched to the model's by value.")
        marks = guess_marks(reference, runtime, batch)
    unordered = after_selection(runtime.graph)  # only the outputs tell which row is which
    return [mark for mark in marks if mark.value not in unordered]


def compare_layers(
    reference: Reference,
    runtime: Backend,
    marks: list[Mark],
    batch: Tensors,
    tolerance: float | None,
) -> list[Comparison]:
    expected = reference.layers(batch, marks) if marks else {}
    if not expected or runtime.graph is None:
        return []
    if runtime.quantised:
        return compare_rounded_layers(runtime, marks, batch, expected)
    yardsticks, own = reference.own_errors(batch, marks, expected)
    expected = {
        name: array for name, array in expected.items() if own.get(name, math.inf) < math.inf
    }
    found = runtime.layer_results(as_feeds(batch), expected)
    folded = folded_before(runtime.graph, marks)
    layers = []
    for mark in (mark for mark in marks if mark.value in found):
        yardstick, result, wanted = yardsticks[mark.value], found[mark.value], expected[mark.value]
        peak = yardstick.peak or 1
        derived = tolerance_for(own[mark.value] / peak, runtime.precision, wanted.size)
        layer = Comparison(mark.module, None, derived if tolerance is None else tolerance)
        layer.folded = [name for name in folded[mark.value] if name != mark.module]
        error = math.inf
        if isinstance(result, float):
            error = result / peak
        elif result.shape == wanted.shape:
            margin = margin_for(runtime.precision)
            error = yardstick.error(yardstick.differences(result), peak, layer.tolerance, margin)
        if math.isfinite(error):
            layer.error = error
        else:
            layer.problem = "not finite, or of another shape"
        layers.append(layer)
    return layers
