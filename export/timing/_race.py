"""Times two graphs side by side on a CPU, so that a busy machine slows both alike."""

import platform
import time

import onnx_ir as ir

from ..core._errors import ExportError
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..runtimes._onnxruntime import run_session, served_session, typed_feeds

DEVICE = f"{platform.machine()}, 1 thread"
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


def race(first: Contestant, second: Contestant, is_brief: bool = False) -> list[float]:
    """The best milliseconds of each. A turn is two runs, of which the first fills the caches.

    A brief race may end after one turn, so its result needs confirming.
    """
    best, start = [float("inf")] * 2, time.perf_counter()
    for count in range(_MOST_ROUNDS):
        if count >= (1 if is_brief else _LEAST_ROUNDS) and time.perf_counter() - start > _SECONDS:
            break
        for index, each in enumerate((first, second)):
            best[index] = min(best[index], each.milliseconds(), each.milliseconds())
    return best
