"""Holds an ONNX file against the one it was made from, where there is no PyTorch model to ask."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core._errors import ExportError
from ..graph._flow import after_selection
from ..graph._marks import Mark
from ..load._inputs import Tensors, as_feeds, as_specs, random_example, sized
from ..load._samples import Data, Samples, open_samples
from ..report import ParityReport
from ..runtimes._backend import Arrays
from ..runtimes._onnxruntime import OnnxRuntime
from ._judge import compare_outputs, conclude, first_batch
from ._rounded import compare_rounded_layers

_SIZES_TO_TRY = (64, 224)  # for dynamic axes other than the batch


class SourceFile(OnnxRuntime):
    """Its own error is how far its outputs move when its inputs are rounded."""

    optimised = shakes_each_step = False

    def results(self, inputs: Tensors) -> Arrays:
        return self._numeric(self.run(as_feeds(inputs)))

    def rough_results(self, inputs: Tensors, look: int) -> Arrays:
        feeds = as_feeds(inputs).items()
        return self._numeric(self.run({name: self._nudged(x, look) for name, x in feeds}))

    def runs(self, inputs: Tensors) -> bool:
        try:
            return all(np.array_equal(y, y) for y in self.results(inputs).values())  # no NaN
        except ExportError:
            return False

    def other_paths(self, inputs_at: Callable[[int], Tensors], sizes: list[int]) -> list[int]:
        return []

    def _numeric(self, outputs: Arrays) -> Arrays:
        kept = {
            n: y for n, y in outputs.items() if isinstance(y, np.ndarray) and y.dtype.kind in "fiub"
        }
        for name in outputs.keys() - kept.keys():
            self.notes[:] = {*self.notes, f"{name} is not a numeric tensor, and was not compared."}
        return kept

    def _nudged(self, array: np.ndarray, look: int) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        spacing = {"fp32": 2**-22, "fp16": 2**-10, "bf16": 2**-7}[self.precision]
        factors = 1 + spacing * np.random.default_rng(look).uniform(-1, 1, array.shape)
        return np.asarray(array * factors, array.dtype)


def compare_files(
    source: Path,
    result: Path,
    data: Data | Samples | None,
    tolerance: float | None,
    marks: list[Mark] | None = None,
) -> ParityReport:
    """`marks` name values that a quantised result shares with its source."""
    report = ParityReport(str(result), "onnxruntime", "not run", reference="the source file")
    try:
        before = SourceFile(source)
        data = _inputs_that_run(before) if data is None else data
    except ExportError as reason:
        report.notes.append(f"The result was not checked. {reason}")
        return report
    samples = open_samples(
        random_example(specs) if (specs := as_specs(data)) else data, before.inputs
    )
    after = OnnxRuntime(result)
    compare_outputs(before, after, samples, tolerance, report)
    report.notes += [note for note in before.notes if "not compared" in note]
    if marks:
        picked, batch = after_selection(after.graph), first_batch(after, samples)
        marks = [mark for mark in marks if mark.value not in picked]
        found = before.layer_results(as_feeds(batch), {mark.value: np.zeros(0) for mark in marks})
        expected = {mark.value: mark.applied_to(found[mark.value]) for mark in marks}
        present = {value.name for node in after.graph.graph for value in node.outputs}
        marks = [mark for mark in marks if mark.value in present]
        report.layers = compare_rounded_layers(after, marks, batch, expected)
    conclude(report, after, layers_decide=tolerance is None)
    return report


def _inputs_that_run(source: SourceFile) -> Samples:
    for size in _SIZES_TO_TRY:
        with suppress(ExportError):
            samples = open_samples(random_example(sized(source.inputs, size)), source.inputs)
            if source.runs(next(samples.batches()).inputs):
                return replace(samples, description="random inputs")
    raise ExportError("The source fails on random inputs. Give --input or --data.")
