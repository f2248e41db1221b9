"""Holds an artifact against the model that it came from: outputs first, then layer by layer."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np

from ..core._errors import ExportError, listing
from ..core._progress import step
from ..graph._terms import axis_sizes
from ..load._inputs import Tensors, as_feeds
from ..load._samples import Batch, Samples
from ..load._stress import extreme_inputs, telling_inputs
from ..load._torch_model import Model, describe
from ..report import Condition, ParityReport
from ..runtimes._backend import Arrays, Backend
from ._layers import compare_layers, marks_of
from ._outputs import Oracle, OutputJudge
from ._reference import Reference
from ._rounded import RoundedOracle
from ._sizes import Sizes
from ._task import accuracy_of
from ._tolerance import tolerance_for

_MOST_SHAPES = 12  # that a report lists
_SHARP = 0.25  # a layer with other weights is off by more than this


def judge(
    model: Model,
    runtime: Backend,
    samples: Samples,
    tolerance: float | None,
    report: ParityReport,
    assumptions: Sequence[Condition] = (),
) -> None:
    """`assumptions` are the tracer's. The report states those that the artifact depends on."""
    batch = first_batch(runtime, samples)
    reference = Reference(model, runtime.precision, batch, exact=not runtime.quantised)
    report.reference = f"PyTorch {str(reference.dtype).removeprefix('torch.')}"
    outputs = compare_outputs(reference, runtime, samples, tolerance, report, assumptions)
    if not outputs.has_failed and (served := runtime.with_defaults()):
        outputs = _compare_as_served(model, served, samples, report) or outputs
    failing = outputs.failing_inputs
    wrong = [output.name for output in report.outputs if not output.passed]
    if failing or any(output.problem != "missing" for output in report.outputs):
        batch = failing or batch
        with step("Comparing layers"):
            marks = marks_of(reference, runtime, batch, may_guess=bool(wrong))
            report.layers = compare_layers(reference, runtime, marks, batch, tolerance)
    if replayed := runtime.replay(model, batch, partial(_replay_limit, tolerance)):
        names = {layer.name for layer in replayed if not layer.passed}
        report.layers = replayed + [x for x in report.layers if not (x.passed or x.name in names)]
    report.notes += reference.notes
    conclude(report, outputs, runtime, tolerance is None or not all(x.passed for x in replayed))


def _compare_as_served(
    model: Model, served: Backend, samples: Samples, report: ParityReport
) -> OutputJudge | None:
    """At the tolerance of that session's own arithmetic. Returns its judge if it fails."""
    found = ParityReport(report.artifact, report.backend, "failed")
    reference = Reference(
        model, served.precision, first_batch(served, samples), exact=not served.quantised
    )
    outputs = compare_outputs(reference, served, samples, None, found)
    if outputs.has_failed:
        report.outputs, report.accuracy = found.outputs, found.accuracy
        report.notes += ["It fails in a default session, though not with TF32 off.", *found.notes]
        return outputs
    if served.precision == "tf32":
        error = max(output.error or 0 for output in found.outputs)
        report.notes.append(
            f"In a default session, which rounds to TF32, the error is {error:.1e}."
        )
    return None


def first_batch(runtime: Backend, samples: Samples) -> Tensors:
    """The one to compare layers on. For a quantised graph, each is held in memory four times."""
    few = samples.split(2)[0] if runtime.quantised else samples
    return next(few.batches(Sizes(runtime).takes_batch)).inputs


def compare_outputs(
    oracle: Oracle,
    runtime: Backend,
    samples: Samples,
    tolerance: float | None,
    report: ParityReport,
    assumptions: Sequence[Condition] = (),
) -> OutputJudge:
    """On all the data, at other sizes, and on made-up inputs if those leave a doubt."""
    strict = runtime.in_gpu_arithmetic()
    strict_source = oracle.in_gpu_arithmetic() if isinstance(oracle, Backend) else None
    if runtime.quantised and runtime.graph is not None:
        oracle = RoundedOracle(oracle, runtime.graph)
    sizes, outputs = Sizes(runtime), OutputJudge(oracle, runtime, tolerance)
    judges = [outputs]
    if strict is not None:
        own = oracle if runtime.quantised or strict_source is None else cast(Oracle, strict_source)
        judges.append(OutputJudge(own, strict, tolerance))
    shapes: dict[str, None] = {}
    batch_sizes: set[int] = set()
    with step("Comparing outputs") as done:
        small = next(samples.split(2)[0].batches(sizes.takes_batch)).inputs
        if assumptions:
            sizes.survey(
                assumptions,
                oracle,
                small,
                lambda inputs: OutputJudge(oracle, runtime, tolerance).add(Batch(inputs)),
            )
        probes = map(Batch, sizes.probes(oracle, small, batch_sizes))
        for batch in itertools.chain(samples.batches(sizes.takes_batch), probes):
            given = axis_sizes(runtime.inputs, batch.inputs)
            for condition in sizes.rules_out(batch.inputs):
                raise ExportError(
                    f"The file is right only where {condition}, and the data has the sizes "
                    f"{describe(batch.inputs)}. Give other data, or export with such an example."
                )
            for each in judges:
                each.add(batch, controlled=each is outputs)
            if len(shapes) < _MOST_SHAPES or not batch.samples:
                shapes[describe(batch.inputs)] = None
            batch_sizes.add(given.get(sizes.batch, 0))
            report.samples += batch.samples
            done(report.samples / len(samples))
        if runtime.precision == "fp16" and not any(each.has_failed for each in judges):
            _look_for_overflow(judges[-1], small, samples.is_example)
        if not (runtime.quantised or any(each.has_failed for each in judges)):
            _try_better_inputs(outputs, small)
    if not outputs.has_failed and judges[-1].has_failed:
        judges[-1].figures, outputs = outputs.figures, judges[-1]
        report.notes.append("It fails in true fp16, as on a GPU. A CPU hides that.")
    report.outputs, report.input_shapes = outputs.results(), list(shapes)
    report.conditions, report.data = sizes.conditions, samples.description
    report.accuracy, remark = accuracy_of(outputs.figures, samples)
    report.notes += [*outputs.notes, *samples.notes, *filter(None, [remark])]
    return outputs


def _look_for_overflow(outputs: OutputJudge, example: Tensors, floats: bool) -> None:
    """Flat inputs are ill-conditioned, so they count only where the artifact is not finite."""
    for inputs in extreme_inputs(example, floats=floats):
        with suppress(ExportError):  # the artifact need not take them
            if not _is_finite(outputs.runtime.run(as_feeds(inputs))) and _takes(outputs, inputs):
                outputs.add(Batch(inputs))
                outputs.notes.append("It overflows on flat or smooth inputs, or a padded mask.")
                return


def _try_better_inputs(outputs: OutputJudge, example: Tensors) -> None:
    """At 16 bits they stay within the range that the file was made for."""
    for inputs in telling_inputs(example, (1, 4, 16) if outputs.precision == "fp32" else (1,)):
        if outputs.has_failed or not outputs.doubt():
            return
        if _takes(outputs, inputs):
            outputs.add(Batch(inputs), controlled=True)


def _takes(outputs: OutputJudge, inputs: Tensors) -> bool:
    return outputs.oracle.runs(inputs) and _is_finite(outputs.oracle.results(inputs))


def _is_finite(results: Arrays) -> bool:
    arrays = (y for y in results.values() if isinstance(y, np.ndarray) and y.dtype.kind == "f")
    return all(np.isfinite(y).all() for y in arrays)


def conclude(
    report: ParityReport, outputs: OutputJudge, runtime: Backend, layers_decide: bool
) -> None:
    wrong = [output.name for output in report.outputs if not output.passed]
    diverged = [layer.name for layer in report.layers if not layer.passed]
    if wrong or (diverged and layers_decide):
        report.status, report.first_divergence = "failed", (diverged + wrong)[0]
    elif outputs.unmatched:
        report.status = "inconclusive"
        report.notes.insert(
            0,
            f"The model has nothing to compare {listing(outputs.unmatched)} with. Give a model "
            "that returns every output of the file, or a file with only the model's.",
        )
    elif doubt := outputs.doubt(layers_decide and any(x.tolerance < _SHARP for x in report.layers)):
        report.status = "inconclusive"
        lower = "" if outputs.tolerance is None else ", or lower --tolerance"
        report.notes.insert(
            0,
            f"This check could not have failed: {doubt}. Give --data with more real inputs, on "
            f"which the outputs differ{lower}.",
        )
    else:
        report.status = "passed"
    report.precision = runtime.quantised or runtime.precision
    report.notes = list(dict.fromkeys(report.notes + runtime.notes))


def _replay_limit(tolerance: float | None, precision: str, values: int) -> float:
    """A replayed layer's reference starts from the same rounded input: its own error is nil."""
    return tolerance_for(0, precision, values) if tolerance is None else tolerance
