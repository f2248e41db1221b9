"""`verify`: load the artifact in a runtime, fit the inputs to it, and judge it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..core._errors import check_choice
from ..core._files import PathLike, existing_file
from ..core._progress import step
from ..engine._record import ENGINE_ENDINGS
from ..graph._terms import read_terms
from ..load._example import random_samples
from ..load._inputs import as_specs, sized
from ..load._samples import Data, Samples, open_samples
from ..load._torch_model import Model, WithConstants, split_constants, user_module
from ..parity._judge import judge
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


def verify(
    model: Model,
    artifact_path: PathLike,
    inputs: Data | None = None,
    *,
    backend: str | None = None,
    tolerance: float | None = None,
) -> ParityReport:
    """Compares an exported file with `model` in float64. See `.passed` and `.first_divergence`.

    `inputs` are any number of samples, a file of them, or a folder of pictures. Without them,
    random ones are used. `backend` is "onnxruntime" for an ONNX file and "tensorrt" for an engine,
    unless it is given. `tolerance` bounds each output's error. By default it follows from
    PyTorch's own error at the artifact's precision, and every layer must meet its own too.
    """
    return verified(model, artifact_path, inputs, backend, tolerance)


def verified(
    model: Model,
    artifact_path: PathLike,
    data: Data | Samples | None,
    backend: str | None,
    tolerance: float | None,
    assumptions: Sequence[Condition] = (),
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
        if isinstance(model, torch.nn.Module) and (terms := read_terms(runtime.graph)).constants:
            model = WithConstants(model, terms.arguments, terms.constants)
        if data is None or as_specs(data):
            samples = random_samples(model, as_specs(data) or sized(runtime.inputs), runtime.inputs)
        else:
            samples = open_samples(data, runtime.inputs, user_module(model))
        judge(model, runtime, samples, tolerance, report, assumptions)
    except CannotRunHere as reason:
        report.status = "built, not run"
        report.notes.append(str(reason))
    return report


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
