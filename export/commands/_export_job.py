"""From a captured graph to a verified draft: fold, verify in fp32, lower the precision, verify."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
import torch

from ..calibration._budget import Task
from ..calibration._peaks import Statistics, measure_peaks, read_statistics
from ..capture._captured import Captured
from ..core._errors import ExportError
from ..core._progress import step
from ..graph._guard import guarded
from ..graph._marks import read_marks, write_marks
from ..graph._onnx_file import save_onnx
from ..graph._pipeline import Pipeline
from ..graph._specs import input_specs, quantised_as, tensor_specs
from ..graph._terms import Terms, read_terms, write_terms
from ..load._heads import class_names
from ..load._samples import Samples
from ..load._torch_model import Model, WithConstants
from ..metrics._task import Measurement, MetricName, resolve_metric
from ..parity._sizes import check_axes_stay_free, far_branches
from ..passes._precision import lower_precision
from ..passes._suppression import expand_drafts
from ..passes.fold import fold_graph
from ..passes.pipeline._attach import with_pipeline
from ..passes.plugins._batch_norm import insert_batch_norm_plugins
from ..report import Condition, ExportReport
from ..timing._latency import cpu_latency
from ._pipeline import Plan
from ._quantize import KEPT_AS_TRAINED, Settings, quantised, raise_unless_passed
from ._verify import verified


@dataclass
class Job:
    model: Model
    plan: Plan
    outputs: dict[str, str]
    metric: MetricName | None
    path: str
    batch_norm: str
    precision: str
    cast_io: bool
    settings: Settings | None
    check: bool
    tolerance: float | None
    notes: list[str]
    statistics: Statistics | None = None

    def __post_init__(self) -> None:
        if self.metric is not None and not self.check:
            raise ExportError("--metric is measured with parity. Leave out --no-verify.")
        stated, self.metric = self.metric, resolve_metric(self.metric, self.plan.pipeline)
        # Pictures alone do not tell that a model classifies them.
        self.budget_metric = None if (stated, self.metric) == (None, "top1") else self.metric
        self._has_pipeline = self.plan.pipeline != Pipeline()

    def write_fp32(self, captured: Captured, samples: Samples, draft: Path) -> ExportReport:
        """Every export is verified here: fewer bits would hide a small fault, or a wrong size."""
        graph = captured.graph
        if captured.route != "torch.export" and not self.check:
            problem = f"Only parity makes {captured.route} safe. Leave out --no-verify."
            raise ExportError(" ".join([problem, *captured.notes[-1:]]))
        report = self._fold(graph, samples)
        if self.metric and self.check:  # which refuses labels that it cannot read
            given = self.plan.pipeline, self.plan.file_samples(samples), report.outputs
            Measurement(self.metric, *given, class_names(self.model))
        report.captured_by = captured.route
        report.notes[:0] = self.notes + captured.notes
        _save(graph, draft)
        # Even unchecked, a file must not take sizes at which the model runs other code.
        if not (self.check or any(assumption.place for assumption in captured.assumptions)):
            return report
        is_final = self.check and not (self._goes_on(graph) or self._has_pipeline)
        data = samples if is_final else self.plan.few(samples)
        model = self.plan.network if self._has_pipeline else self.model
        metric = self.metric if is_final else None
        tolerance = None if self._calibrates(graph) else self.tolerance
        axes = {size for spec in samples.specs for size in spec.shape if isinstance(size, str)}
        assumed = captured.assumptions + [Condition(f"{axis} != 1") for axis in sorted(axes)]
        if captured.blind_at:
            assumed[:0] = far_branches(self.plan.network, samples, captured.blind_at)
        parity = verified(model, draft, data, "onnxruntime", tolerance, assumed, metric)
        if conditions := parity.conditions:
            check_axes_stay_free(conditions, data)
            write_terms(graph, replace(read_terms(graph), conditions=conditions))
            _save(graph, draft)
            if is_final:  # those are other bytes
                parity = verified(model, draft, data, "onnxruntime", tolerance, metric=metric)
        if self.check:
            report.parity = parity
            raise_unless_passed(report, is_final)
        else:
            report.notes += [f"The file runs only where {condition}." for condition in conditions]
        return report

    def finish(self, graph: ir.Model, samples: Samples, report: ExportReport, draft: Path) -> None:
        given, lowers = self.plan.file_samples(samples), self._goes_on(graph)
        if self._has_pipeline:
            self._write(graph, report, draft)
        in_fp32 = None
        is_raced = self.settings and self.settings.scheme.for_cpu and self._calibrates(graph)
        runs = self.precision != "bf16" and self.batch_norm != "plugin"  # on a CPU
        if self.check and runs and not is_raced:
            in_fp32 = cpu_latency(draft, given)
        if lowers:
            self._write(self._lowered(graph, samples, report), report, draft)
        if self.check and (lowers or self._has_pipeline):
            options = "onnxruntime", self.tolerance
            report.parity = verified(self.model, draft, given, *options, metric=self.metric)
            raise_unless_passed(report)
        if in_fp32 and lowers:
            report.latency = replace(cpu_latency(draft, given), fp32_ms=in_fp32.ms)
        elif in_fp32:
            report.latency = in_fp32

    def _lowered(self, graph: ir.Model, samples: Samples, report: ExportReport) -> ir.Model:
        marks = read_marks(graph)
        if self.settings and self._calibrates(graph):
            given, names = self.plan.file_samples(samples), dict(class_names(self.model))
            task = Task(self.budget_metric, self.plan.pipeline, self._whole, given, names)
            graph, marks = quantised(graph, marks, samples, self.settings, task, report)
        elif self.precision in ("fp16", "bf16"):
            with step(f"Converting to {self.precision}"):
                peaks = measure_peaks(graph, samples, self.statistics)
                report.kept_in_fp32 = lower_precision(
                    graph, self.precision, peaks, self.cast_io, self.batch_norm == "plugin"
                )
        write_marks(graph, marks)
        if self.batch_norm == "plugin":
            plugins = set(insert_batch_norm_plugins(graph))
            for fate in (fate for fate in report.folding.batch_norms if fate.name in plugins):
                fate.action, fate.reason = "plugin", ""
        return graph

    def _whole(self, graph: ir.Model) -> ir.Model:
        if not self._has_pipeline:
            return graph
        return with_pipeline(graph, self.plan.pipeline, self.outputs)

    def _write(self, graph: ir.Model, report: ExportReport, draft: Path) -> None:
        graph, report.pipeline = self._whole(graph), self.plan.pipeline.steps()
        _save(graph, draft)
        report.inputs, report.outputs = input_specs(graph), tensor_specs(graph.graph.outputs)

    def _calibrates(self, graph: ir.Model) -> bool:
        return self.settings is not None and not quantised_as(graph)

    def _goes_on(self, graph: ir.Model) -> bool:
        is_half = self.precision in ("fp16", "bf16")
        return is_half or self.batch_norm == "plugin" or self._calibrates(graph)

    def _fold(self, graph: ir.Model, samples: Samples) -> ExportReport:
        """Folding comes before precision, so that each weight is rounded from its folded value."""
        terms, marks, trained = Terms(), read_marks(graph), quantised_as(graph)
        if trained:
            terms.target = self.settings.scheme.target if self.settings else "tensorrt"
        if isinstance(self.model, WithConstants):
            terms.arguments, terms.constants = self.model.arguments, self.model.constants
        terms.outputs = {} if self._has_pipeline else self.outputs  # a network has chosen them
        write_terms(graph, terms)
        expand_drafts(graph)
        if self.precision == "fp16" and samples.is_example:
            self.statistics = read_statistics(graph, samples)
        with step("Folding"):
            folding = fold_graph(graph, self.path, keep=self.batch_norm != "fold")
        write_marks(graph, marks)
        inputs, outputs = input_specs(graph), tensor_specs(graph.graph.outputs)
        report = ExportReport(self.path, trained or self.precision, inputs, outputs, folding)
        report.notes += [KEPT_AS_TRAINED] * bool(trained)
        is_static = all(isinstance(size, int) for spec in inputs for size in spec.shape[:1])
        if is_static and isinstance(self.model, torch.export.ExportedProgram):
            report.notes.append("The captured model fixes the batch size.")
        return report


def _save(graph: ir.Model, draft: Path) -> None:
    for earlier in draft.parent.iterdir():  # an earlier draft may have needed a side file
        earlier.unlink()
    save_onnx(guarded(graph), draft)
