"""Times two graphs side by side on a CPU, so that a busy machine slows both alike."""

import platform
import statistics
import time
from typing import NamedTuple

import onnx_ir as ir

from ..core._errors import ExportError
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..runtimes._onnxruntime import run_session, served_session, typed_feeds

DEVICE = f"{platform.machine()}, 1 thread"
CALL_MS = 0.05  # a difference that is lost in the cost of a call
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 25, 1.0


class Contestant:
    """On one thread, with the smallest batch that the graph takes."""

    def __init__(self, model: ir.Model, samples: Samples) -> None:
        self._session = served_session(model)
        try:
            run_session(
                self._session, feeds := as_feeds(next(samples.split(1)[0].batches()).inputs)
            )
        except ExportError:  # as its model, it takes no single sample
            run_session(self._session, feeds := as_feeds(next(samples.batches()).inputs))
        self.batch = len(feeds[samples.batched[0]]) if samples.batched else 1
        self._feeds = typed_feeds(self._session, feeds)

    def milliseconds(self) -> float:
        start = time.perf_counter()
        self._session.run(None, self._feeds)
        return 1e3 * (time.perf_counter() - start)


class Times(NamedTuple):
    first: float  # the best milliseconds
    second: float
    lead: float  # of the second, at its best and in the median turn alike

    def second_wins(self, by: float = 0.0) -> bool:
        """By that share of the first's time."""
        return self.lead > max(by * self.first, CALL_MS)


def race(first: Contestant, second: Contestant, is_brief: bool = False) -> Times:
    """A turn is two runs of each, of which the first fills the caches.

    On a busy machine one of them may catch the only quiet moment, so the best times do not decide
    alone. A brief race may end after one turn, so its result needs confirming.
    """
    turns, start = [], time.perf_counter()
    for count in range(_MOST_ROUNDS):
        if count >= (1 if is_brief else _LEAST_ROUNDS) and time.perf_counter() - start > _SECONDS:
            break
        turns.append([min(each.milliseconds(), each.milliseconds()) for each in (first, second)])
    best, other = map(min, zip(*turns, strict=True))
    return Times(best, other, min(best - other, statistics.median(a - b for a, b in turns)))
