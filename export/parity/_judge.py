"""Holds an artifact against the model that it came from: outputs first, then layer by layer."""

import itertools
from collections.abc import Sequence
from functools import partial

from ..core._progress import step
from ..graph._terms import axis_sizes, broken
from ..load._inputs import Tensors
from ..load._samples import Batch, Samples
from ..load._torch_model import Model, describe
from ..report import Condition, ParityReport
from ..runtimes._backend import Backend
from ._layers import compare_layers, marks_of
from ._outputs import Oracle, OutputJudge
from ._reference import Reference
from ._rounded import RoundedOracle
from ._sizes import Sizes
from ._task import accuracy_of
from ._tolerance import tolerance_for

_MOST_SHAPES = 12  # that a report lists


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
    failing = compare_outputs(reference, runtime, samples, tolerance, report, assumptions)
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
    conclude(report, runtime, tolerance is None or not all(x.passed for x in replayed))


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
) -> Tensors | None:
    """On all the data, and then at other sizes. Returns the worst inputs, if any failed."""
    if runtime.quantised and runtime.graph is not None:
        oracle = RoundedOracle(oracle, runtime.graph)
    sizes, outputs = Sizes(runtime), OutputJudge(oracle, runtime, tolerance)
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
            outputs.add(batch)
            for condition in broken(sizes.conditions, given):
                report.notes.append(f"The data breaks the file's condition {condition}.")
            if len(shapes) < _MOST_SHAPES or not batch.samples:
                shapes[describe(batch.inputs)] = None
            batch_sizes.add(given.get(sizes.batch, 0))
            report.samples += batch.samples
            done(report.samples / len(samples))
    report.outputs, report.input_shapes = outputs.results(), list(shapes)
    report.conditions, report.data = sizes.conditions, samples.description
    report.accuracy, remark = accuracy_of(outputs.figures, samples)
    report.notes += [*outputs.notes, *samples.notes, *filter(None, [remark])]
    return outputs.failing_inputs


def conclude(report: ParityReport, runtime: Backend, layers_decide: bool) -> None:
    wrong = [output.name for output in report.outputs if not output.passed]
    diverged = [layer.name for layer in report.layers if not layer.passed]
    if wrong or (diverged and layers_decide):
        report.status, report.first_divergence = "failed", (diverged + wrong)[0]
    elif report.outputs:
        report.status = "passed"
    report.precision = runtime.quantised or runtime.precision
    report.notes = list(dict.fromkeys(report.notes + runtime.notes))


def _replay_limit(tolerance: float | None, precision: str, values: int) -> float:
    """A replayed layer's reference starts from the same rounded input: its own error is nil."""
    return tolerance_for(0, precision, values) if tolerance is None else tolerance
