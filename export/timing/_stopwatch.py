"""Times the parts of a call, whatever runs it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..report import TensorSpec, Timing
from ..runtimes._backend import Arrays

WARM_UP = 3  # runs at least, and a tenth of the time
LEAST_RUNS, MOST_RUNS = 10, 10_000


class Call(NamedTuple):
    """Each part returns once its work is done. On a CPU nothing is moved."""

    upload: Callable[[], object] | None
    compute: Callable[[], object]
    download: Callable[[], object] | None


@dataclass(kw_only=True)
class Runner(ABC):
    inputs: list[TensorSpec]
    device: str
    precision: str
    graph: ir.Model | None
    profile: dict[str, list[int]] = field(default_factory=dict)  # of an engine
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def prepare(self, feeds: Arrays) -> Call: ...

    @abstractmethod
    def node_times(self, feeds: Arrays) -> dict[tuple[str, str], float]:
        """Milliseconds of one run, by the runtime's own name and operator of each node."""

    def close(self) -> None:  # noqa: B027
        pass


def timed(call: Call, batch: int, seconds: float, done: Callable[[float], None]) -> Timing:
    _repeated(call, WARM_UP, seconds / 10, lambda fraction: None)
    parts = _repeated(call, LEAST_RUNS, seconds, done)
    totals, (upload, compute, download) = parts.sum(1), np.median(parts, axis=0).tolist()
    median, p99 = np.percentile(totals, [50, 99]).tolist()
    rate = float(1e3 * batch / totals.mean())
    return Timing(batch, len(totals), median, p99, compute, upload, download, rate)


def _repeated(call: Call, least: int, seconds: float, done: Callable[[float], None]) -> np.ndarray:
    runs: list[list[float]] = []
    start = time.perf_counter()
    while len(runs) < least or (time.perf_counter() - start < seconds and len(runs) < MOST_RUNS):
        runs.append([_milliseconds(part) if part else 0.0 for part in call])
        done(min(len(runs) / least, (time.perf_counter() - start) / seconds))
    return np.array(runs)


def _milliseconds(part: Callable[[], object]) -> float:
    start = time.perf_counter()
    part()
    return 1e3 * (time.perf_counter() - start)
