"""`quantize`: fold -> calibrate -> Q/DQ within the budget -> parity, and only then the file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch

from ..calibration._budget import Task, advice_for, measure_for, split_for
from ..calibration._quantiser import Quantiser
from ..calibration._search import Search
from ..core._errors import ExportError, check_choice, explained
from ..core._files import PathLike, check_outputs, existing_file, scratch_folder, staged
from ..core._progress import step
from ..graph._guard import guarded
from ..graph._marks import Mark, layer_name, read_marks, write_marks
from ..graph._onnx_file import check_spares_source, load_onnx, save_onnx
from ..graph._pipeline import Pipeline
from ..graph._specs import input_specs, precision_of, quantised_as
from ..graph._terms import read_terms
from ..load._inputs import as_specs
from ..load._samples import Data, Samples, open_samples
from ..metrics._task import MetricName, resolve_metric
from ..parity._source_file import compare_files
from ..parity._tolerance import check_tolerance
from ..passes._opset import raise_opset
from ..passes.fold import fold_graph
from ..passes.quantise._forms import GELU_OPSET
from ..passes.quantise._grid import Scheme
from ..passes.quantise._layers import Layer, has_plain_weights, products
from ..report import ExportReport, Latency, ParityError, Quantisation, QuantizeReport
from ..timing._latency import cpu_latency
from ..timing._race import DEVICE, Contestant, race

QUANTISED = ("int8", "fp8")
QDQ_OPSET = 19  # the first whose Q and DQ take fp16 and fp8
KEPT_AS_TRAINED = "The model's own Q/DQ nodes were kept. Nothing more was quantised."


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    float_precision: str
    max_drop: float | None
    cast_io: bool = False
    keep_float: Sequence[str] = ()
    allow_slower: bool = False


def settings_for(
    precision: str,
    target: str | None,
    float_precision: str | None,
    max_drop: float | None,
    cast_io: bool = False,
    keep_float: str | Sequence[str] = (),
    allow_slower: bool = False,
) -> Settings:
    check_choice("precision", precision, QUANTISED)
    check_choice("target", target := target or "tensorrt", ("tensorrt", "onnxruntime"))
    float_precision = float_precision or ("fp16" if target == "tensorrt" else "fp32")
    check_choice("float_precision", float_precision, ("fp32", "fp16"))
    if target == "onnxruntime" and (precision, float_precision) != ("int8", "fp32"):
        raise ExportError(
            "ONNX Runtime's CPU kernels take int8 with the rest in fp32. For fp8 or fp16, use "
            "--target tensorrt."
        )
    if max_drop is not None and not (0 < max_drop <= 100 and math.isfinite(300 / max_drop)):
        raise ExportError(f"--max-drop is in points, above 0 and up to 100, not {max_drop}.")
    if allow_slower and target != "onnxruntime":
        raise ExportError("--allow-slower applies to --target onnxruntime. No other is timed.")
    texts = [keep_float] if isinstance(keep_float, str) else keep_float
    names = [name.strip() for text in texts for name in text.split(",") if name.strip()]
    scheme = Scheme(precision, target)
    return Settings(scheme, float_precision, max_drop, cast_io, names, allow_slower)


def quantize(
    onnx_in: PathLike,
    onnx_out: PathLike,
    data: Data,
    *,
    precision: str = "int8",
    target: str = "tensorrt",
    float_precision: str | None = None,
    max_drop: float | None = None,
    tolerance: float | None = None,
    check: bool = True,
    metric: MetricName | None = None,
    keep_float: str | Sequence[str] = (),
    allow_slower: bool = False,
) -> QuantizeReport:
    """Folds an fp32 ONNX file from any framework, and quantises it. The paths may be the same.

    If the budget cannot hold, parity fails, or a file for a CPU is slower than the source, this
    raises ParityError and writes nothing.

    Args:
        data: Real inputs, a file of them, or an `ImageFolder`.
        precision: "int8" or "fp8".
        target: The runtime that is to fuse the Q/DQ nodes: "tensorrt", or "onnxruntime" on a CPU.
        float_precision: Of what is not quantised. By default, fp16 for TensorRT and else fp32.
        max_drop: Points of `metric` that may be lost. By default, one of the outputs' variance.
        metric: "top1", "miou", "cosine", or a function of a sample's outputs and target.
        keep_float: Names of layers or of modules around them, which may have wildcards.
        allow_slower: Write a file for "onnxruntime" even if it is slower than fp32 on this CPU.
    """
    settings = settings_for(
        precision, target, float_precision, max_drop, False, keep_float, allow_slower
    )
    task = Task(resolve_metric(metric, Pipeline()))
    if max_drop is None and task.metric not in (None, "miou"):
        raise ExportError("Here --metric says what the budget is in. Add --max-drop.")
    check_tolerance(tolerance)
    source = existing_file(onnx_in, "ONNX file")
    check_outputs([onnx_out], [data])
    check_real(None if as_specs(data) else data)
    model = load_onnx(source)
    check_spares_source(model, source, onnx_out)
    if read_terms(model).pipeline:
        raise ExportError(
            f"{source} holds steps around its network, which must stay in floats. Export it again "
            f"with --precision {precision}."
        )
    samples, marks = open_samples(data, input_specs(model)), read_marks(model)
    if not (is_trained := keeps_own_nodes(model, settings)):
        split_for(samples, max_drop, task.metric)
        _prepare(model, source)
    with staged(onnx_out) as draft, scratch_folder() as folder:
        with (
            step("Folding"),
            explained(f"{source} is not a valid model", "Try onnx.checker on it."),
        ):
            report = QuantizeReport(str(onnx_out), fold_graph(model, str(onnx_out)))
        if marks:
            write_marks(model, marks)
        save_onnx(guarded(model), folded := draft if is_trained else folder / "folded.onnx")
        if check:
            with step("Comparing the folded graph with the source"):
                few = samples if is_trained else samples.split(2)[0]
                report.parity = compare_files(
                    source, folded, few, tolerance if is_trained else None
                )
            raise_unless_passed(report, is_final=is_trained)
        if is_trained:
            report.notes.append(KEPT_AS_TRAINED)
        else:
            own = read_marks(model)
            layers = list(map(_mark_of, products(model)))
            result, rescaled = quantised(model, own or layers, samples, settings, task, report)
            if own:
                write_marks(result, rescaled)
            save_onnx(guarded(result), draft)
            if check:
                report.parity = compare_files(folded, draft, samples, tolerance, rescaled)
                raise_unless_passed(report)
            if check and not report.latency:
                fp32_ms = cpu_latency(folded, samples).ms
                report.latency = replace(cpu_latency(draft, samples), fp32_ms=fp32_ms)
        report.bytes = sum(file.stat().st_size for file in draft.parent.iterdir())
    return report


@torch.inference_mode(False)  # it takes gradients
def quantised(
    model: ir.Model,
    marks: list[Mark],
    samples: Samples,
    settings: Settings,
    task: Task,
    report: ExportReport | QuantizeReport,
) -> tuple[ir.Model, list[Mark]]:
    """From a folded fp32 graph. Fills in the report, and raises unless it is accurate and fast."""
    split = split_for(samples, settings.max_drop, task.metric)
    scheme, fp32, report.parity = settings.scheme, model.clone(), None
    measure = measure_for(model, split.judging, settings.max_drop, task, report.notes)
    quantiser = Quantiser(
        model,
        split.calibration,
        scheme,
        settings.float_precision,
        settings.cast_io,
        settings.keep_float,
    )
    search = Search(quantiser, measure, split, spares=settings.max_drop is None)
    if scheme.for_cpu and search.budget.holds and not settings.allow_slower:
        search.return_slow(fp32, samples)
    result, report.kept_in_fp32 = search.result(), quantiser.kept_in_fp32
    report.quantisation = found = Quantisation(
        scheme.precision,
        scheme.target,
        settings.float_precision,
        quantiser.samples,
        quantiser.equalised,
        search.describe(),
        search.budget,
        harm_is_measured=True,
        tuned_blocks=len(quantiser.tuned_for(search.layers)),
    )
    if not search.budget.holds:
        report.notes.append(
            f"Even the least harmful {scheme.precision} layer may lose too much, so {report.path} "
            f"was not written. {advice_for(search.budget, len(samples))}Allow more with "
            "--max-drop, or export in fp16."
        )
        raise ParityError(report)
    if scheme.for_cpu:
        with step("Timing it beside fp32"):
            pair = [Contestant(task.whole(x), task.samples or samples) for x in (result, fp32)]
            times = race(pair[0], pair[1])
        report.latency = Latency(times.first, times.second, pair[0].batch, DEVICE)
        found.is_slower = times.second_wins() and not settings.allow_slower
    if found.is_slower:
        report.notes.append(
            f"On this CPU integers do not make it faster, so {report.path} was not written. Serve "
            "the fp32 file. For the smaller size, or for another CPU, add --allow-slower."
        )
        raise ParityError(report)
    return result, quantiser.rescaled(marks, search.layers)


def check_real(data: Data | None) -> None:
    if data is None:
        raise ExportError(
            "Calibration needs real data: the ranges of random inputs would ruin the accuracy. "
            "Give --data, as a folder of pictures or a file of inputs."
        )


def keeps_own_nodes(model: ir.Model, settings: Settings) -> bool:
    """Whether the graph has Q/DQ nodes already, as from quantisation-aware training."""
    own = quantised_as(model)
    if own and (own != settings.scheme.precision or settings.max_drop or settings.keep_float):
        raise ExportError(
            f"The model has {own} Q/DQ nodes of its own, which stay as they are. Ask for {own}, "
            "and leave out --max-drop and --keep-float."
        )
    return bool(own)


def raise_unless_passed(report: ExportReport | QuantizeReport, is_final: bool = True) -> None:
    """A check on a few samples, before the one on all of them, may be inconclusive."""
    assert report.parity is not None
    report.parity = replace(report.parity, artifact=report.path)
    if not report.parity.passed and (is_final or report.parity.status != "inconclusive"):
        report.notes.append(f"{report.path} was not written.")
        raise ParityError(report)


def _mark_of(node: ir.Node) -> Mark:
    """With its bias, where that is a node of its own."""
    place = Layer(node).bias_place() if has_plain_weights(node) else None
    return Mark((place[0] if place else node).outputs[0].name or "", layer_name(node), 0, 1)


def _prepare(model: ir.Model, source: PathLike) -> None:
    if precision_of(model) != "fp32":
        raise ExportError(f"{source} is in {precision_of(model)}. Quantise the fp32 file.")
    if any(node.domain == "trainops" for node in model.graph):
        raise ExportError(f"{source} holds plugins. Quantise a file with folded batch norms.")
    has_gelu = any(node.op_type == "Erf" for node in model.graph)
    raise_opset(model, GELU_OPSET if has_gelu else QDQ_OPSET, source)
