"""The latency that a report leads with."""

from contextlib import closing
from pathlib import Path

import numpy as np

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._terms import broken, read_terms
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..report import Latency
from ._onnxruntime import OnnxRuntimeRunner
from ._stopwatch import timed

_SECONDS = 0.05  # beyond the least number of runs


def cpu_latency(path: Path, samples: Samples) -> Latency:
    """Of the smallest batch that the file takes, in a default session."""
    with (
        step(f"Timing {path.name}") as done,
        closing(OnnxRuntimeRunner(path, False, None)) as runner,
    ):
        try:
            call = runner.prepare(feeds := _feeds(samples.split(1)[0], runner))
        except ExportError:  # as its model, it takes no single sample
            call = runner.prepare(feeds := _feeds(samples, runner))
        size = len(feeds[samples.batched[0]]) if samples.batched else 1
        ms = timed(call, size, _SECONDS, done).median_ms
        is_native = runner.precision == "fp32" or read_terms(runner.graph).target == "onnxruntime"
        return Latency(ms, None, size, runner.device, emulated=not is_native)


def _feeds(samples: Samples, runner: OnnxRuntimeRunner) -> dict[str, np.ndarray]:
    conditions = read_terms(runner.graph).conditions
    axis = str(next((spec.shape[0] for spec in samples.specs if spec.shape), ""))
    return as_feeds(next(samples.batches(lambda size: not broken(conditions, {axis: size}))).inputs)
