"""`verify`: load the artifact in a runtime, fit the inputs to it, and judge it."""

from collections.abc import Callable
from pathlib import Path

from ..core._errors import check_choice
from ..core._files import PathLike, existing_file
from ..core._progress import step
from ..load._inputs import Inputs, matched, random_for
from ..load._torch_model import Model
from ..parity._compare import (
    check_tolerance,
)
from ..parity._judge import judge
from ..report import ParityError, ParityReport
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
_ENGINE_ENDINGS = (".engine", ".plan", ".trt")


def verify(
    model: Model,
    artifact_path: PathLike,
    inputs: Inputs | PathLike | None = None,
    *,
    backend: str | None = None,
    tolerance: float | None = None,
) -> ParityReport:
    """Compares an exported file with `model` in float64. See `.passed` and `.first_divergence`.

    `inputs` are any number of samples, or a file of them. Without them, random ones are used.
    `backend` is "onnxruntime" for an ONNX file and "tensorrt" for an engine, unless it is given.
    `tolerance` bounds each output's largest error over its largest value. By default it follows
    from PyTorch's own error at the artifact's precision, and every layer must meet its own too.
    """
    path = existing_file(artifact_path, "artifact")
    backend = backend or ("tensorrt" if path.suffix.lower() in _ENGINE_ENDINGS else "onnxruntime")
    check_choice("The backend", backend, list(BACKENDS))
    check_tolerance(tolerance)
    report = ParityReport(str(artifact_path), backend, "failed")
    try:
        with step(f"Loading {path.name} in {backend}"):
            runtime = BACKENDS[backend](path)
        data = matched(random_for(runtime.inputs) if inputs is None else inputs, runtime.inputs)
        judge(model, runtime, data, tolerance, report)
    except CannotRunHere as reason:
        report.status = "built, not run"
        report.notes.append(str(reason))
    return report


def assert_parity(
    model: Model,
    artifact_path: PathLike,
    inputs: Inputs | PathLike | None = None,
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
