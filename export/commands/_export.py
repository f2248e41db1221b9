"""`export`: model -> ONNX -> fold -> precision -> parity, and only then the file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from ..calibration._budget import split_for
from ..capture._captured import Captured
from ..capture._routes import captures
from ..core._errors import ExportError, check_choice, listing
from ..core._files import PathLike, check_outputs, staged
from ..core._progress import step
from ..engine._build import build_engine, check_engine_options
from ..engine._profile import resolve_profile
from ..engine._record import record_path
from ..graph._pipeline import PICTURES
from ..graph._specs import input_specs
from ..load._heads import Outputs, parse_outputs, with_outputs
from ..load._images import ImageFolder
from ..load._inputs import Inputs, as_specs
from ..load._samples import Data, Samples
from ..load._torch_model import (
    Model,
    check_weights,
    has_fake_quantisers,
    inference_copy,
    split_constants,
    user_module,
)
from ..metrics._task import MetricName
from ..parity._tolerance import check_tolerance
from ..passes.quantise._forms import GELU_OPSET
from ..report import EngineReport, ExportReport, ParityError
from ._export_job import Job
from ._pipeline import plan_for
from ._quantize import (
    QDQ_OPSET,
    QUANTISED,
    Settings,
    check_real,
    keeps_own_nodes,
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
    outputs: Outputs | None = None,
    preprocess: bool | ImageFolder = False,
    fit: str | None = None,
    nms: bool | Mapping[str, Any] | None = None,
    mask: bool = False,
    metric: MetricName | None = None,
    keep_float: str | Sequence[str] = (),
    allow_slower: bool = False,
) -> ExportReport:
    """Writes `model`, as it runs in eval mode, to an ONNX file, and proves that the two agree.

    The model is left as it was. Unless parity passes, this raises ParityError and writes nothing.

    Args:
        example_inputs: A tensor, a tuple of them, or a dict by name. Any None, bool, number or
            text among them is fixed in the graph. None takes one from `data` or the model.
        batch_norm: "fold" into other layers, "keep" as standard nodes, or a TensorRT "plugin".
        precision: "fp32", "fp16" or "bf16". Or "int8" or "fp8", calibrated on `data`.
        cast_io: Give inputs and outputs that precision too.
        static_batch: Fix the batch size at the example's.
        dynamic: More dynamic axes: "height", "width", "depth" or "[INPUT:]AXIS=NAME".
        data: Real inputs, a file of them or a folder of pictures.
        tolerance, metric: As in `verify`.
        check: Whether to verify.
        engine: Where to put a TensorRT engine.
        engine_options: Arguments for `build_engine`, such as {"batch": "1:8:32"}.
        triton: A Triton model repository, to put the engine in, or else the ONNX file.
        target, float_precision, max_drop, keep_float, allow_slower: As in `quantize`.
        outputs: Those to keep, as ["logits", "aux=side"] or {"aux": "side"}.
        preprocess: The file takes uint8 RGB pictures of any size, channels last. Without `data`,
            an ImageFolder here gives the mean and the like.
        fit: How a picture becomes the input: "crop", "stretch" or "letterbox".
        nms: The file gives count, boxes, scores and labels. True, or a dict of any of "score",
            "iou" and "max_detections".
        mask: The file gives a class for each pixel.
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
        settings = settings_for(
            precision, target, float_precision, max_drop, cast_io, keep_float, allow_slower
        )
        _check_quantisable(model, settings, data, batch_norm, engine)
    elif (target, float_precision, max_drop) != (None, None, None) or keep_float or allow_slower:
        raise ExportError(
            "--target, --float-precision, --max-drop, --keep-float and --allow-slower need "
            "--precision int8 or fp8."
        )
    model, example_inputs = split_constants(model, example_inputs)
    notes = check_weights(inference_copy(model))
    if (names := parse_outputs(outputs)) and user_module(model) is None:
        raise ExportError("--outputs needs the model: a .pt2 file keeps the outputs that it has.")
    chosen = with_outputs(model, names)
    plan = plan_for(chosen, example_inputs, data, dynamic, preprocess, fit, nms, mask)
    example = plan.example
    for name in set(names.values()) & {*example.inputs, *[PICTURES] * bool(preprocess)}:
        raise ExportError(f"{name} is the name of an input. Choose another with --outputs OLD=NEW.")
    job = Job(
        model, plan, names, metric, str(path), batch_norm, precision, cast_io, settings, check,
        tolerance, notes,
    )  # fmt: skip

    def attempt(captured: Captured) -> tuple[ExportReport, Samples]:
        samples = plan.samples_for(input_specs(captured.graph))
        if engine is not None:
            ranges = engine_options.get("ranges") or {}
            resolve_profile(plan.file_samples(samples).specs, engine_options.get("batch"), ranges)
        if settings and not keeps_own_nodes(captured.graph, settings):
            check_real(data)
            split_for(samples, max_drop, job.budget_metric)
        return job.write_fp32(captured, samples, draft), samples

    with staged(path) as draft:
        found = captures(
            plan.network,
            example.inputs,
            static_batch,
            plan.dynamic,
            opset or max(least_opset, GELU_OPSET if settings else 0),
            opset is None,
        )
        graph, (report, samples) = _first_that_passes(found, attempt)
        job.finish(graph, samples, report, draft)
        report.bytes = sum(file.stat().st_size for file in draft.parent.iterdir())
    try:
        if engine is not None:
            given = {"data": plan.file_samples(samples), "tolerance": tolerance, "metric": metric}
            run = partial(verified, model, backend="tensorrt", **given)  # type: ignore[arg-type]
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
