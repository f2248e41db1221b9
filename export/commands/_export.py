"""`export`: model -> ONNX -> fold -> precision -> parity, and only then the file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from ..calibration._peaks import measure_peaks
from ..capture._captured import Captured
from ..capture._routes import captures
from ..core._errors import ExportError, check_choice, listing
from ..core._files import PathLike, check_outputs, staged
from ..core._progress import step
from ..engine._build import build_engine, check_engine_options
from ..engine._profile import resolve_profile
from ..engine._record import record_path
from ..graph._marks import read_marks, write_marks
from ..graph._onnx_file import save_onnx
from ..graph._specs import input_specs, tensor_specs
from ..graph._terms import read_terms, write_terms
from ..load._example import example_for
from ..load._inputs import Inputs, as_feeds
from ..load._samples import Data, Samples
from ..load._torch_model import Model, WithConstants, check_weights, inference_copy, split_constants
from ..parity._tolerance import check_tolerance
from ..passes._precision import lower_precision
from ..passes.fold import fold_graph
from ..passes.plugins._batch_norm import insert_batch_norm_plugins
from ..report import Condition, EngineReport, ExportReport, ParityError
from ._triton import check_repository, write_triton_repository
from ._verify import verified

T = TypeVar("T")
DEFAULT_OPSET = 18
BF16_OPSET = 22  # the first in which Conv and the pools take bf16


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
) -> ExportReport:
    """Writes `model`, as it runs in eval mode, to an ONNX file, and proves that the two agree.

    The model is left as it was. If parity fails, this raises ParityError and writes nothing.

    Args:
        example_inputs: A tensor, a tuple of them, or a dict by name. Any None, bool, number or
            text among them is fixed in the graph. None takes the first sample of `data`, or
            else the example that the model carries.
        batch_norm: "fold" into other layers, "keep" as standard nodes, or a TensorRT "plugin".
        precision: "fp32", "fp16" or "bf16". What would overflow stays in fp32.
        cast_io: Give inputs and outputs that precision too.
        static_batch: Fix the batch size at the example's.
        dynamic: More dynamic axes: "height", "width", "depth" or "[INPUT:]AXIS=NAME".
        data: Real inputs, a file of them or a folder of pictures, for ranges and parity.
        tolerance: For parity, in place of the one that follows from PyTorch's own error.
        check: Whether to verify.
        engine: Where to put a TensorRT engine, built once the ONNX file is in place.
        engine_options: Arguments for `build_engine`, such as {"batch": "1:8:32"}.
        triton: A Triton model repository, to put the engine in, or else the ONNX file.
    """
    check_choice("batch_norm", batch_norm, ("fold", "keep", "plugin"))
    check_choice("precision", precision, ("fp32", "fp16", "bf16"))
    check_tolerance(tolerance)
    least_opset = BF16_OPSET if precision == "bf16" else DEFAULT_OPSET
    if opset is not None and opset < least_opset:
        raise ExportError(f"An export in {precision} needs opset {least_opset} or later.")
    engine_options = engine_options or {}
    _check_destinations(path, data, engine, engine_options, triton, batch_norm)
    model, example_inputs = split_constants(model, example_inputs)
    notes = check_weights(inference_copy(model))
    if data is None and precision == "fp16":
        notes.append("Ranges were measured on the example only. Give real data too.")
    example = example_for(model, example_inputs, data)

    def attempt(captured: Captured, draft: Path) -> tuple[ExportReport, Samples]:
        graph = captured.graph
        if captured.route != "torch.export" and not check:
            raise ExportError(
                f"Only parity makes {captured.route} safe. Leave out --no-verify. "
                + " ".join(captured.notes[-1:])
            )
        samples = example.samples_for(input_specs(graph))
        if engine is not None:
            resolve_profile(
                samples.specs, engine_options.get("batch"), engine_options.get("ranges") or {}
            )
        report = _optimise(graph, str(path), samples, batch_norm, precision, cast_io)
        report.captured_by, report.notes = captured.route, notes + captured.notes
        if isinstance(model, torch.export.ExportedProgram) and not _has_dynamic_batch(report):
            report.notes.append("The captured model fixes the batch size.")
        _state_terms(graph, model, [] if check else [a for a in captured.assumptions if a.place])
        report.notes += [
            f"The file may be right only where {c}." for c in read_terms(graph).conditions
        ]
        save_onnx(graph, draft)
        if check:
            axes = {size for spec in samples.specs for size in spec.shape if isinstance(size, str)}
            assumed = captured.assumptions + [Condition(f"{axis} != 1") for axis in sorted(axes)]
            parity = verified(model, draft, samples, "onnxruntime", tolerance, assumed)
            report.parity = replace(parity, artifact=str(path))
            if not parity.passed:
                report.notes.append(f"{path} was not written.")
                raise ParityError(report)
            if parity.conditions:
                _state_terms(graph, model, parity.conditions)
                save_onnx(graph, draft)
        return report, samples

    with staged(path) as draft:
        found = captures(model, example.inputs, static_batch, dynamic, opset or least_opset)
        report, samples = _first_that_passes(found, partial(attempt, draft=draft))
        report.bytes = sum(file.stat().st_size for file in draft.parent.iterdir())
    if engine is not None:
        run = partial(verified, model, data=samples, backend="tensorrt", tolerance=tolerance)
        try:
            report.engine = build_engine(
                path, engine, check=run if check else None, **engine_options
            )
        except ParityError as failure:
            assert isinstance(failure.report, EngineReport)
            raise ParityError(replace(report, engine=failure.report)) from None
    if triton is not None:
        report.triton = str(write_triton_repository(engine or path, triton))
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


def _first_that_passes(found: Iterator[Captured], attempt: Callable[[Captured], T]) -> T:
    failures: list[Exception] = []
    while True:
        with step("Tracing the model"):
            captured = next(found, None)
        if captured is None:
            raise failures[0]
        try:
            return attempt(captured)
        except (ParityError, ExportError) as failure:
            failures.append(failure)


def _optimise(
    graph: ir.Model, path: str, samples: Samples, batch_norm: str, precision: str, cast_io: bool
) -> ExportReport:
    """Folding comes before precision, so that each weight is rounded from its folded value."""
    marks, as_plugins, kept_in_fp32 = read_marks(graph), batch_norm == "plugin", []
    with step("Folding"):
        folding = fold_graph(graph, path, keep=batch_norm != "fold")
    if precision != "fp32":
        with step(f"Converting to {precision}"):
            peaks = measure_peaks(graph, (as_feeds(batch.inputs) for batch in samples.batches()))
            kept_in_fp32 = lower_precision(graph, precision, peaks, cast_io, as_plugins)
    write_marks(graph, marks)
    if as_plugins:
        plugins = set(insert_batch_norm_plugins(graph))
        for fate in (fate for fate in folding.batch_norms if fate.name in plugins):
            fate.action, fate.reason = "plugin", ""
    outputs = tensor_specs(graph.graph.outputs)
    return ExportReport(path, precision, input_specs(graph), outputs, folding, kept_in_fp32)


def _state_terms(graph: ir.Model, model: Model, conditions: list[Condition]) -> None:
    terms = replace(read_terms(graph), conditions=conditions)
    if isinstance(model, WithConstants):
        terms.arguments, terms.constants = model.arguments, model.constants
    write_terms(graph, terms)


def _has_dynamic_batch(report: ExportReport) -> bool:
    return any(isinstance(size, str) for spec in report.inputs for size in spec.shape[:1])
