"""Holds a folded ONNX file against its source, where there is no PyTorch model to ask."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ..core._errors import ExportError
from ..core._files import PathLike
from ..load._inputs import Inputs, as_feeds, matched, random_for
from ..load._torch_model import describe
from ..report import ParityReport
from ..runtimes._onnxruntime import OnnxRuntime
from ._batches import batches_for
from ._compare import compare_output, error_of, joined, tolerance_for

_SIZES_TO_TRY = (64, 224)  # for dynamic axes other than the batch


class _Unoptimised(OnnxRuntime):
    optimised = False


def compare_files(
    source: Path, folded: Path, inputs: Inputs | PathLike | None, tolerance: float | None
) -> ParityReport:
    """The tolerance follows from how far the source's outputs move when its inputs are rounded."""
    report = ParityReport(str(folded), "onnxruntime", "not run", reference="the source file")
    try:
        before = _Unoptimised(source)
        inputs = _inputs_that_run(before) if inputs is None else inputs
    except ExportError as reason:
        report.notes.append(f"The result was not checked. {reason}")
        return report
    after = OnnxRuntime(folded)
    batches = batches_for(before.inputs, matched(inputs, before.inputs))
    feeds = [as_feeds(batch) for batch in batches]
    expected = [before.run(feed) for feed in feeds]
    nudged = [
        before.run({name: _nudged(x, before.precision) for name, x in feed.items()})
        for feed in feeds
    ]
    actual = [after.run(feed) for feed in feeds]
    for name in before.outputs:
        wanted = [outputs[name] for outputs in expected]
        if not all(isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in wanted):
            report.notes.append(f"{name} is not a numeric tensor, and was not compared.")
            continue
        noise = error_of(joined([outputs[name] for outputs in nudged]), joined(wanted))
        derived = tolerance_for(noise, before.precision, joined(wanted).size)
        limit = derived if tolerance is None else tolerance
        report.outputs.append(
            compare_output(name, [run.get(name) for run in actual], wanted, limit)
        )
    wrong = [output.name for output in report.outputs if not output.passed]
    if report.outputs:
        report.status = "failed" if wrong else "passed"
    report.first_divergence = wrong[0] if wrong else None
    report.precision = before.precision
    report.input_shapes = list(dict.fromkeys(map(describe, batches)))
    report.samples = sum(len(np.atleast_1d(next(iter(feed.values())))) for feed in feeds)
    return report


def _inputs_that_run(source: OnnxRuntime) -> Inputs:
    for size in _SIZES_TO_TRY:
        with suppress(ExportError):
            inputs = matched(random_for(source.inputs, size), source.inputs)
            outputs = source.run(as_feeds(inputs)).values()
            if all(np.array_equal(y, y) for y in outputs):  # no NaN
                return inputs
    raise ExportError("The source fails on random inputs. Give --input or --data.")


def _nudged(array: np.ndarray, precision: str) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    spacing = {"fp32": 2**-22, "fp16": 2**-10, "bf16": 2**-7}[precision]
    factors = 1 + spacing * np.random.default_rng(0).uniform(-1, 1, array.shape)
    return np.asarray(array * factors, array.dtype)
