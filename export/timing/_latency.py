"""The latency that a report leads with."""

from contextlib import closing
from pathlib import Path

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
        conditions = read_terms(runner.graph).conditions
        axis = str(next((spec.shape[0] for spec in samples.specs if spec.shape), ""))
        batches = samples.split(1)[0].batches(lambda size: not broken(conditions, {axis: size}))
        inputs = next(batches).inputs
        size = len(inputs[samples.batched[0]]) if samples.batched else 1
        timing = timed(runner.prepare(as_feeds(inputs)), size, _SECONDS, done)
        return Latency(timing.median_ms, None, size, runner.device)
