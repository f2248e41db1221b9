"""`profile`: load each artifact, time whole calls at each batch size, and then its layers."""

import math
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..core._errors import ExportError, check_choice
from ..core._files import PathLike, existing_file
from ..core._progress import step
from ..load._inputs import as_feeds, as_specs, check_size, random_example, with_batch
from ..load._samples import Data, open_samples
from ..report import ArtifactProfile, ProfileReport, TensorSpec
from ..timing._names import by_layer
from ..timing._onnxruntime import OnnxRuntimeRunner
from ..timing._stopwatch import Runner, timed
from ..timing._tensorrt import EngineRunner
from ._verify import default_backend

_TRUSTED_RUNS = 100


def profile(
    artifact: PathLike | Sequence[PathLike],
    *,
    backend: str | None = None,
    batch: int | Sequence[int] | None = None,
    inputs: Data | None = None,
    seconds: float = 2.0,
    threads: int | None = None,
) -> ProfileReport:
    """Measures the latency, throughput and slowest layers of ONNX files or engines, after warm-up.

    Args:
        backend: For the ONNX files: "onnxruntime" (the default) or "onnxruntime-cuda".
        batch: The batch sizes. By default 1, or the one that the artifact needs.
        inputs: Needed for other dynamic axes, and where the time depends on the data.
        seconds: For each batch size of each artifact. At least 10 runs are made.
        threads: Of ONNX Runtime on the CPU. By default, one for each core.
    """
    given = [artifact] if isinstance(artifact, str | os.PathLike) else artifact
    paths = [existing_file(path, "artifact") for path in given]
    sizes = [batch] if isinstance(batch, int) else list(batch or ())
    if backend is not None:
        check_choice("The backend", backend, ("onnxruntime", "onnxruntime-cuda", "tensorrt"))
    if not paths or min(sizes, default=1) < 1 or not 0 < seconds < math.inf:
        raise ExportError("Name an artifact, batch sizes from 1 up, and a time above 0.")
    if threads is not None and not 1 <= threads <= 1024:
        raise ExportError(f"The number of threads must be from 1 to 1024, not {threads}.")
    report = ProfileReport([])
    for path in paths:
        own = "tensorrt" if default_backend(path) == "tensorrt" else backend or "onnxruntime"
        with step(f"Loading {path.name} in {own}"):
            runner = _runner(path, own, threads)
        with closing(runner):
            result = ArtifactProfile(str(path), own, runner.device, runner.precision)
            _measure(runner, result, _batch_sizes(runner, sizes, path), inputs, seconds)
            report.notes += runner.notes
        report.artifacts.append(result)
    if any(t.runs < _TRUSTED_RUNS for result in report.artifacts for t in result.timings):
        report.notes.append(
            f"With under {_TRUSTED_RUNS} runs, the 99th percentile is about the slowest run. "
            "Raise --seconds."
        )
    report.notes = list(dict.fromkeys(report.notes))
    return report


def _runner(path: Path, backend: str, threads: int | None) -> Runner:
    if backend == "tensorrt":
        return EngineRunner(path)
    return OnnxRuntimeRunner(path, backend == "onnxruntime-cuda", threads)


def _batch_sizes(runner: Runner, wanted: list[int], path: Path) -> list[int]:
    axis = next((spec.shape[0] for spec in runner.inputs if spec.shape), 1)
    least, _, most = (
        [axis] * 3 if isinstance(axis, int) else runner.profile.get(axis, (1, 1, 2**31))
    )
    if outside := [size for size in wanted if not least <= size <= most]:
        takes = f"only {least}" if least == most else f"{least} to {most}"
        raise ExportError(f"{path} takes a batch of {takes}, not {outside[0]}. Change --batch.")
    return wanted or [least]


def _measure(
    runner: Runner, result: ArtifactProfile, sizes: list[int], inputs: Data | None, seconds: float
) -> None:
    if inputs is None or as_specs(inputs):
        inputs = random_example(as_specs(inputs) or [_usual(s, runner) for s in runner.inputs])
    samples = open_samples(inputs, runner.inputs)
    first = next(samples.batches()).inputs
    for name in samples.batched:
        check_size([max(sizes), *first[name].shape[1:]])
    for size in sizes:
        feeds = as_feeds(with_batch(first, samples.batched, size))
        with step(f"Timing {result.artifact} at batch {size}") as done:
            result.timings.append(timed(runner.prepare(feeds), size, seconds, done))
    with step("Timing the layers"):
        result.layers = by_layer(runner.node_times(feeds), runner.graph)


def _usual(spec: TensorSpec, runner: Runner) -> TensorSpec:
    shape: list[int | str] = []
    for axis, size in enumerate(spec.shape):
        if isinstance(size, str) and axis and size not in runner.profile:
            raise ExportError(f"The input {spec} has no fixed size. Give --input or --data.")
        shape.append(size if isinstance(size, int) else runner.profile[size][1] if axis else 1)
    return TensorSpec(spec.name, spec.dtype, shape)
