"""`export`: model -> ONNX -> fold -> precision -> parity, and only then the file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from ..calibration._budget import split_for
from ..calibration._peaks import measure_peaks, read_statistics
from ..capture._captured import Captured
from ..capture._routes import captures
from ..core._errors import ExportError, check_choice, listing
from ..core._files import PathLike, check_outputs, staged
from ..core._progress import step
from ..engine._build import build_engine, check_engine_options
from ..engine._profile import resolve_profile
from ..engine._record import record_path
from ..graph._guard import guarded
from ..graph._marks import read_marks, write_marks
from ..graph._onnx_file import save_onnx
from ..graph._specs import input_specs, quantised_as, tensor_specs
from ..graph._terms import Terms, read_terms, write_terms
from ..load._example import example_for
from ..load._inputs import Inputs, as_specs
from ..load._samples import Data, Samples
from ..load._torch_model import (
    Model,
    WithConstants,
    check_weights,
    has_fake_quantisers,
    inference_copy,
    split_constants,
)
from ..parity._sizes import check_axes_stay_free
from ..parity._tolerance import check_tolerance
from ..passes._precision import lower_precision
from ..passes.fold import fold_graph
from ..passes.plugins._batch_norm import insert_batch_norm_plugins
from ..report import Condition, EngineReport, ExportReport, ParityError
from ..timing._latency import cpu_latency
from ._quantize import (
    KEPT_AS_TRAINED,
    QDQ_OPSET,
    QUANTISED,
    Settings,
    check_real,
    keeps_own_nodes,
    quantised,
    raise_unless_passed,
    settings_for,
)
from ._triton import add_to_repository, check_repository
from ._verify import verified

T = TypeVar("T")
DEFAULT_OPSET = 18
# 22 is the first in which Conv and the pools take bf16.
_LEAST_OPSETS = {"bf16": 22, "int8": QDQ_OPSET, "fp8": QDQ_OPSET}


def export(
    model: Model,
    example_inputs: Inputs | None,
    path: PathLike,
    *,
    batch_norm: str = "fold",
    precision: str = "fp32",
    cast_io: bool = False,
    static_batch: bool = False,
    dynamic: Sequence[str] = (),
    opset: int | None = None,
    data: Data | None = None,
    tolerance: float | None = None,
    check: bool = True,
    engine: PathLike | None = None,
    engine_options: Mapping[str, Any] | None = None,
    triton: PathLike | None = None,
    target: str | None = None,
    float_precision: str | None = None,
    max_drop: float | None = None,
) -> ExportReport:
    """Writes `model`, as it runs in eval mode, to an ONNX file, and proves that the two agree.

    The model is left as it was. If parity fails, this raises ParityError and writes nothing.

    Args:
        example_inputs: A tensor, a tuple of them, or a dict by name. Any None, bool, number or
            text among them is fixed in the graph. None takes the first sample of `data`, or
            else the example that the model carries.
        batch_norm: "fold" into other layers, "keep" as standard nodes, or a TensorRT "plugin".
        precision: "fp32", "fp16" or "bf16", where what would overflow stays in fp32. Or "int8"
            or "fp8", calibrated on `data`.
        cast_io: Give inputs and outputs that precision too.
        static_batch: Fix the batch size at the example's.
        dynamic: More dynamic axes: "height", "width", "depth" or "[INPUT:]AXIS=NAME".
        data: Real inputs, a file of them or a folder of pictures, for ranges and parity.
        tolerance: For parity, in place of the one that follows from PyTorch's own error.
        check: Whether to verify.
        engine: Where to put a TensorRT engine, built once the ONNX file is in place.
        engine_options: Arguments for `build_engine`, such as {"batch": "1:8:32"}.
        triton: A Triton model repository, to put the engine in, or else the ONNX file.
        target, float_precision, max_drop: For int8 and fp8, as in `quantize`.
    """
    check_choice("batch_norm", batch_norm, ("fold", "keep", "plugin"))
    check_choice("precision", precision, ("fp32", "fp16", "bf16", *QUANTISED))
    check_tolerance(tolerance)
    least_opset = _LEAST_OPSETS.get(precision, DEFAULT_OPSET)
    if opset is not None and opset < least_opset:
        raise ExportError(f"An export in {precision} needs opset {least_opset} or later.")
    engine_options = engine_options or {}
    _check_destinations(path, data, engine, engine_options, triton, batch_norm)
    settings = None
    if precision in QUANTISED:
        settings = settings_for(precision, target, float_precision, max_drop, cast_io)
        _check_quantisable(model, settings, data, batch_norm, engine)
    elif (target, float_precision, max_drop) != (None, None, None):
        raise ExportError(
            "--target, --float-precision and --max-drop need --precision int8 or fp8."
        )
    model, example_inputs = split_constants(model, example_inputs)
    notes = check_weights(inference_copy(model))
    example = example_for(model, example_inputs, data)
    job = _Job(model, str(path), batch_norm, precision, cast_io, settings, check, tolerance, notes)

    def attempt(captured: Captured) -> tuple[ExportReport, Samples]:
        samples = example.samples_for(input_specs(captured.graph))
        if engine is not None:
            ranges = engine_options.get("ranges") or {}
            resolve_profile(samples.specs, engine_options.get("batch"), ranges)
        if settings and not keeps_own_nodes(captured.graph, settings):
            check_real(data)
            split_for(samples, max_drop)
        return job.write_floats(captured, samples, draft), samples

    with staged(path) as draft:
        found = captures(
            model, example.inputs, static_batch, dynamic, opset or least_opset, opset is None
        )
        graph, (report, samples) = _first_that_passes(found, attempt)
        # A CPU only emulates the other precisions, so its time would mislead.
        for_cpu = settings.scheme.for_cpu if settings else report.precision == "fp32"
        if check and for_cpu and batch_norm != "plugin":
            report.latency = cpu_latency(draft, samples)
        if job.calibrates(graph):
            in_fp32, report.latency = report.latency, None
            job.write_quantised(graph, samples, report, draft)
            if in_fp32:
                report.latency = replace(cpu_latency(draft, samples), fp32_ms=in_fp32.ms)
        report.bytes = sum(file.stat().st_size for file in draft.parent.iterdir())
    try:
        if engine is not None:
            run = partial(verified, model, data=samples, backend="tensorrt", tolerance=tolerance)
            report.engine = build_engine(
                path, engine, check=run if check else None, **engine_options
            )
        if triton is not None:
            home, notes = add_to_repository(path, report.engine, triton)
            report.triton, report.notes = str(home), report.notes + notes
    except ParityError as failure:
        assert isinstance(failure.report, EngineReport)
        report.notes.append(f"{path} was written, and only its engine failed.")
        raise ParityError(replace(report, engine=failure.report)) from None
    except ExportError as error:
        report.notes.append(f"{path} was written, but the next step failed. {error}")
        raise ExportError(f"{error}\n{path} itself was written.", report=report) from error
    return report


def _check_destinations(
    path: PathLike,
    data: Data | None,
    engine: PathLike | None,
    engine_options: Mapping[str, Any],
    triton: PathLike | None,
    batch_norm: str,
) -> None:
    if engine is not None:
        check_engine_options(**engine_options)
    elif engine_options:
        raise ExportError(
            f"{listing(list(engine_options))} only applies to an engine. Add --engine."
        )
    record = record_path(Path(engine)) if engine is not None and Path(engine).name else None
    check_outputs([path, engine, record, engine_options.get("timing_cache")], [data])
    if triton is not None:
        check_repository(engine or path, triton)
        if batch_norm == "plugin":
            raise ExportError("Triton cannot load the plugins. Leave out --batch-norm plugin.")


def _check_quantisable(
    model: Model, settings: Settings, data: Data | None, batch_norm: str, engine: PathLike | None
) -> None:
    if not has_fake_quantisers(model):
        check_real(None if as_specs(data) else data)
    if batch_norm == "plugin":
        raise ExportError("The plugins are a reference in floats. Leave out --batch-norm plugin.")
    if engine is not None and settings.scheme.for_cpu:
        raise ExportError("TensorRT refuses a CPU's unsigned codes. Use --target tensorrt.")


def _first_that_passes(
    found: Iterator[Captured], attempt: Callable[[Captured], T]
) -> tuple[ir.Model, T]:
    failures: list[Exception] = []
    while True:
        with step("Tracing the model"):
            captured = next(found, None)
        if captured is None:
            raise failures[0]
        try:
            return captured.graph, attempt(captured)
        except (ParityError, ExportError) as failure:
            failures.append(failure)


@dataclass
class _Job:
    """From a captured graph to a verified draft."""

    model: Model
    path: str
    batch_norm: str
    precision: str
    cast_io: bool
    settings: Settings | None
    check: bool
    tolerance: float | None
    notes: list[str]

    def calibrates(self, graph: ir.Model) -> bool:
        return self.settings is not None and not quantised_as(graph)

    def write_floats(self, captured: Captured, samples: Samples, draft: Path) -> ExportReport:
        """A graph that is to be quantised is verified here too: 8 bits would hide a small fault."""
        graph, is_final = captured.graph, not self.calibrates(captured.graph)
        if captured.route != "torch.export" and not self.check:
            problem = f"Only parity makes {captured.route} safe. Leave out --no-verify."
            raise ExportError(" ".join([problem, *captured.notes[-1:]]))
        if quantised_as(graph):  # by training
            target = self.settings.scheme.target if self.settings else "tensorrt"
            write_terms(graph, Terms(target=target))
        report = self._optimise(graph, samples)
        report.captured_by, report.notes = captured.route, self.notes + captured.notes
        if quantised_as(graph):
            report.precision = quantised_as(graph)
            report.notes.append(KEPT_AS_TRAINED)
        is_static = all(isinstance(size, int) for spec in report.inputs for size in spec.shape[:1])
        if is_static and isinstance(self.model, torch.export.ExportedProgram):
            report.notes.append("The captured model fixes the batch size.")
        self._save(graph, [], draft)
        # Even unchecked, a file must not take sizes at which the model runs other code.
        if self.check or any(assumption.place for assumption in captured.assumptions):
            axes = {size for spec in samples.specs for size in spec.shape if isinstance(size, str)}
            assumed = captured.assumptions + [Condition(f"{axis} != 1") for axis in sorted(axes)]
            data, tolerance = samples.split(2)[0], None
            if is_final and self.check:
                data, tolerance = samples, self.tolerance
            parity = verified(self.model, draft, data, "onnxruntime", tolerance, assumed)
            if parity.conditions:
                check_axes_stay_free(parity.conditions, samples)
                self._save(graph, parity.conditions, draft)
            if self.check and parity.conditions:  # those are other bytes
                parity = verified(self.model, draft, data, "onnxruntime", tolerance)
            if self.check:
                report.parity = parity
                raise_unless_passed(report, is_final)
            else:
                report.notes += [f"The file runs only where {rule}." for rule in parity.conditions]
        return report

    def write_quantised(
        self, graph: ir.Model, samples: Samples, report: ExportReport, draft: Path
    ) -> None:
        assert self.settings is not None
        result, marks = quantised(graph, read_marks(graph), samples, self.settings, report)
        write_marks(result, marks)
        for earlier in draft.parent.iterdir():  # the floats may have needed a side file
            earlier.unlink()
        save_onnx(guarded(result), draft)
        report.inputs, report.outputs = input_specs(result), tensor_specs(result.graph.outputs)
        if self.check:
            report.parity = verified(self.model, draft, samples, "onnxruntime", self.tolerance)
            raise_unless_passed(report)

    def _optimise(self, graph: ir.Model, samples: Samples) -> ExportReport:
        """Folding comes before precision, so that each weight is rounded from its folded value."""
        marks, as_plugins, kept = read_marks(graph), self.batch_norm == "plugin", []
        from_example = self.precision == "fp16" and samples.is_example
        statistics = read_statistics(graph, samples) if from_example else None
        with step("Folding"):
            folding = fold_graph(graph, self.path, keep=self.batch_norm != "fold")
        if self.precision in ("fp16", "bf16"):
            with step(f"Converting to {self.precision}"):
                peaks = measure_peaks(graph, samples, statistics)
                kept = lower_precision(graph, self.precision, peaks, self.cast_io, as_plugins)
        write_marks(graph, marks)
        if as_plugins:
            plugins = set(insert_batch_norm_plugins(graph))
            for fate in (fate for fate in folding.batch_norms if fate.name in plugins):
                fate.action, fate.reason = "plugin", ""
        outputs = tensor_specs(graph.graph.outputs)
        return ExportReport(self.path, self.precision, input_specs(graph), outputs, folding, kept)

    def _save(self, graph: ir.Model, conditions: list[Condition], draft: Path) -> None:
        terms = replace(read_terms(graph), conditions=conditions)
        if isinstance(self.model, WithConstants):
            terms.arguments, terms.constants = self.model.arguments, self.model.constants
        write_terms(graph, terms)
        save_onnx(guarded(graph), draft)
