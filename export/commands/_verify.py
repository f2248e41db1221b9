"""`verify`: load the artifact in a runtime, fit the inputs to it, and judge it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..core._errors import ExportError, check_choice
from ..core._files import PathLike, existing_file
from ..core._progress import step
from ..engine._record import ENGINE_ENDINGS
from ..graph._pipeline import DETECTIONS, PICTURES, Pipeline
from ..graph._specs import tensor_specs
from ..graph._terms import read_terms
from ..load._example import random_samples
from ..load._heads import class_names, with_outputs
from ..load._inputs import as_specs, sized
from ..load._made_up_pictures import DESCRIPTION, made_up_pictures
from ..load._samples import Data, Samples, open_samples
from ..load._torch_model import Model, WithConstants, split_constants, user_module
from ..metrics._task import Measurement, MetricName, resolve_metric
from ..parity._judge import judge
from ..parity._pipeline import (
    by_file,
    by_library,
    compare_pixels,
    own_preprocessing,
    whole_pipeline,
)
from ..parity._tolerance import check_tolerance
from ..report import Condition, ParityError, ParityReport
from ..runtimes._backend import Backend, CannotRunHere
from ..runtimes._onnxruntime import OnnxRuntime
from ..runtimes._onnxruntime_cuda import OnnxRuntimeCuda
from ..runtimes._plugins import Plugins
from ..runtimes.tensorrt._backend import TensorRT

BACKENDS: dict[str, Callable[[Path], Backend]] = {
    "onnxruntime": OnnxRuntime,
    "onnxruntime-cuda": OnnxRuntimeCuda,
    "tensorrt": TensorRT,
    "plugins": Plugins,
}
_NO_ANSWER = ("missing", "shape", "type", "holds NaN", "infinite", "the reference")


def verify(
    model: Model,
    artifact_path: PathLike,
    inputs: Data | None = None,
    *,
    backend: str | None = None,
    tolerance: float | None = None,
    metric: MetricName | None = None,
) -> ParityReport:
    """Compares an exported file with `model` in float64. See `.passed` and `.first_divergence`.

    `inputs` are samples, a file of them or a folder of pictures, and by default random. `backend`
    is by default "onnxruntime", or "tensorrt" for an engine. `tolerance` bounds each output's error
    in place of the one that follows from PyTorch's own.
    `metric` is "top1", "map", "miou", "cosine", or a function of a sample's outputs and target.
    """
    return verified(model, artifact_path, inputs, backend, tolerance, metric=metric)


def verified(
    model: Model,
    artifact_path: PathLike,
    data: Data | Samples | None,
    backend: str | None,
    tolerance: float | None,
    assumptions: Sequence[Condition] = (),
    metric: MetricName | None = None,
) -> ParityReport:
    path = existing_file(artifact_path, "artifact")
    backend = backend or default_backend(path)
    check_choice("The backend", backend, list(BACKENDS))
    check_tolerance(tolerance)
    report = ParityReport(str(artifact_path), backend, "failed")
    try:
        with step(f"Loading {path.name} in {backend}"):
            runtime = BACKENDS[backend](path)
        model, data = split_constants(model, data)
        names = {spec.name for spec in runtime.inputs} | set(runtime.outputs)
        if runtime.graph is None and (PICTURES in names or names >= set(DETECTIONS)):
            raise ExportError(f"Only its ONNX file says what {path.name} does. Put that beside it.")
        terms = read_terms(runtime.graph)
        pipeline = terms.pipeline or Pipeline()
        metric = resolve_metric(metric, pipeline)
        if isinstance(model, torch.nn.Module) and terms.constants:
            model = WithConstants(model, terms.arguments, terms.constants)
        model = with_outputs(model, terms.outputs)
        if pipeline.fit and (data is None or as_specs(data)):
            samples = open_samples(made_up_pictures(), runtime.inputs)
            samples = replace(samples, description=DESCRIPTION, is_example=True)
        elif data is None or as_specs(data):
            samples = random_samples(model, as_specs(data) or sized(runtime.inputs), runtime.inputs)
        else:
            samples = open_samples(
                data, runtime.inputs, user_module(model), None, pipeline.usual_fit
            )
        task = None
        if metric and runtime.graph:
            outputs = tensor_specs(runtime.graph.graph.outputs)
            task = Measurement(metric, pipeline, samples, outputs, class_names(model))
        elif metric:
            raise ExportError(f"--metric needs the ONNX file that {path.name} was built from.")
        if terms.pipeline:
            model = _judge_pipeline(model, pipeline, runtime, samples, tolerance, report)
        else:
            judge(model, runtime, samples, tolerance, report, assumptions)
        unusable = any(output.problem.startswith(_NO_ANSWER) for output in report.outputs)
        if task and report.outputs and not unusable:
            task.run(model, runtime, report)
    except CannotRunHere as reason:
        report.status = "built, not run"
        report.notes.append(str(reason))
    return report


def _judge_pipeline(
    model: Model,
    pipeline: Pipeline,
    runtime: Backend,
    samples: Samples,
    tolerance: float | None,
    report: ParityReport,
) -> Model:
    """Returns the pipeline as its library runs it."""
    if pipeline.fit is None:
        judge(whole := whole_pipeline(model, pipeline, None), runtime, samples, tolerance, report)
        return whole
    assert runtime.graph is not None
    own = own_preprocessing(model, pipeline)
    in_file = by_file(runtime.graph, pipeline.fit, shaken=report.backend != "onnxruntime")
    with step("Comparing the prepared pictures"):
        pixels = compare_pixels(in_file(torch.float64), by_library(own), pipeline.fit, samples)
    if pixels.passed:
        judge(whole_pipeline(model, pipeline, in_file), runtime, samples, tolerance, report)
    else:
        report.first_divergence, report.reference = pixels.name, own.description
        report.notes.append(
            "The file does not prepare pictures as the model's own transform does. To state the "
            "steps yourself, export with --input, --fit, --mean and --std."
        )
    report.layers.insert(0, pixels)
    report.data = f"{samples.description}; for the model: {own.description}"
    return whole_pipeline(model, pipeline, lambda dtype: by_library(own))


def default_backend(path: Path) -> str:
    return "tensorrt" if path.suffix.lower() in ENGINE_ENDINGS else "onnxruntime"


def assert_parity(
    model: Model,
    artifact_path: PathLike,
    inputs: Data | None = None,
    *,
    backend: str | None = None,
    tolerance: float | None = None,
) -> ParityReport:
    """`verify` for a test suite: raises ParityError, an AssertionError, unless it passes."""
    __tracebackhide__ = True
    report = verify(model, artifact_path, inputs, backend=backend, tolerance=tolerance)
    if not report.passed:
        raise ParityError(report)
    return report
