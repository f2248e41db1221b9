"""Holds an ONNX file against the one it was made from, where there is no PyTorch model to ask."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..graph._flow import after_selection
from ..graph._marks import Mark
from ..graph._nodes import op_type
from ..graph._onnx_file import side_files
from ..graph._terms import read_terms
from ..load._inputs import Tensors, as_feeds, as_specs, random_example, random_inputs, sized
from ..load._samples import Data, Samples, open_samples
from ..passes.quantise._layers import PRODUCTS
from ..report import ParityReport
from ..runtimes._backend import Arrays
from ..runtimes._onnxruntime import OnnxRuntime, run_session, session_of
from ._controls import other_weight
from ._judge import compare_outputs, conclude, first_batch
from ._rounded import compare_rounded_layers

_SIZES_TO_TRY = (64, 224)  # for dynamic axes other than the batch
_WEIGHTED = (*PRODUCTS, "BatchNormalization", "LSTM", "GRU", "RNN")


class SourceFile(OnnxRuntime):
    """Its own error is how far its outputs move with rounded inputs and the default rewrites."""

    optimised = shakes_each_step = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._last: tuple[Tensors | None, Arrays] = None, {}
        as_served = self.precision == "fp32" and not self.quantised
        self._rough = session_of(self.graph, optimised=True) if as_served else None

    def prepare(self) -> bool:
        """Some releases of ONNX Runtime follow no link to a side file."""
        is_foreign = self.quantised == "int8" and not read_terms(self.graph).target
        self.optimised = is_foreign and self.precision == "fp32"  # it was made for those kernels
        return super().prepare() or (self.path.is_symlink() and bool(side_files(self.graph)))

    def results(self, inputs: Tensors) -> Arrays:
        if self._last[0] is not inputs:
            self._last = inputs, self.run(as_feeds(inputs))
        return self._last[1]

    def rough_results(self, inputs: Tensors, look: int) -> Arrays:
        feeds = {name: self._nudged(x, look) for name, x in as_feeds(inputs).items()}
        try:
            return run_session(self._rough or self._session, feeds)
        except ExportError:  # an input must be exact, as a resize's factor of 1
            return self.results(inputs)

    def other_results(self, inputs: Tensors) -> Arrays | None:
        other, random = self.graph.clone(), np.random.default_rng(0)
        weights = dict.fromkeys(
            value
            for node in other.graph.all_nodes()
            for value in node.inputs[1:2]
            if op_type(node) in _WEIGHTED and value and value.const_value is not None
            if value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
        )
        for value in weights:
            assert value.const_value is not None
            moved = other_weight(value.const_value.numpy(), random)
            value.const_value = ir.tensor(moved, name=value.name)
        try:
            return run_session(self.session_for(other), as_feeds(inputs)) if weights else None
        except ExportError:  # which no check would miss
            return {}

    def runs(self, inputs: Tensors) -> bool:
        try:
            return all(np.array_equal(y, y) for y in self.results(inputs).values())  # no NaN
        except ExportError:
            return False

    def other_paths(self, inputs_at: Callable[[int], Tensors], sizes: list[int]) -> list[int]:
        return []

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
    outputs = compare_outputs(before, after, samples, tolerance, report)
    if marks:
        picked, batch = after_selection(after.graph), first_batch(after, samples)
        marks = [mark for mark in marks if mark.value not in picked]
        found = before.layer_results(as_feeds(batch), {mark.value: np.zeros(0) for mark in marks})
        expected = {mark.value: mark.applied_to(found[mark.value]) for mark in marks}
        present = {value.name for node in after.graph.graph for value in node.outputs}
        marks = [mark for mark in marks if mark.value in present]
        report.layers = compare_rounded_layers(after, marks, batch, expected)
    conclude(report, outputs, after, layers_decide=tolerance is None)
    return report


def _inputs_that_run(source: SourceFile) -> Samples:
    for size in _SIZES_TO_TRY:
        with suppress(ExportError):
            normal = random_inputs(sized(source.inputs, size))
            # From 0 to 1, for a root or a logarithm.
            for values in normal, [x.sigmoid() if x.is_floating_point() else x for x in normal]:
                samples = open_samples(values, source.inputs)
                if source.runs(next(samples.batches()).inputs):
                    return replace(samples, description="random inputs")
    raise ExportError("The source fails on random inputs. Give --input or --data.")
