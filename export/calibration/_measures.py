"""What a budget is measured in, on samples that calibration did not see."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ..graph._flow import after_selection, on_data
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..metrics._task import Measurement
from ..report import Budget
from ..runtimes._onnxruntime import run_session, session_of, with_outputs
from ._scores import Scores, by_sample, winners_in
from ._variance import Variance

VARIANCE = "the outputs' variance"
_KEPT_VALUES = 2**26  # of the float graph's results
_GROUPS = 8  # of samples, whose figures differ by the standard error


class Measure(ABC):
    sees_selected_rows = True

    def __init__(self, samples: Samples, max_drop: float) -> None:
        self.samples, self.max_drop = samples, max_drop

    @abstractmethod
    def of(self, quantised: ir.Model) -> Budget: ...

    def _budget(self, name: str, drop: float, parts: list[float], samples: int) -> Budget:
        error = np.std(parts, ddof=1) / math.sqrt(len(parts)) if len(parts) > 1 else 0
        return Budget(self.max_drop, name, round(float(drop), 9), float(error), samples)


class LostVariance(Measure):
    """Of the output that loses most. One that is sorted or whole is judged by what it came from."""

    sees_selected_rows = False

    def __init__(self, samples: Samples, max_drop: float, model: ir.Model) -> None:
        """`model` is read at the first measurement, so it may be equalised until then."""
        super().__init__(samples, max_drop)
        self._model = model

    def of(self, quantised: ir.Model) -> Budget:
        expected, variances = self._reference
        pairs = zip(expected, self._results(quantised), strict=False)
        lost = np.array(
            [
                np.concatenate(
                    [own.lost(found[name], exact[name]) for name, own in variances.items()]
                )
                for (exact, _), (found, _) in pairs
            ]
        )
        worst = 100 * lost[:, lost.sum(0).argmax()]
        count = sum(samples for _, samples in expected)
        return self._budget(VARIANCE, worst.sum(), list(worst * len(worst)), count)

    @cached_property
    def _reference(self) -> tuple[list[tuple[dict[str, np.ndarray], int]], dict[str, Variance]]:
        kept, size = [], 0
        for found, samples in self._results(self._model):
            kept.append((found, samples))
            if (size := size + sum(y.size for y in found.values())) > _KEPT_VALUES:
                break
        return kept, {name: Variance([y[name] for y, _ in kept]) for name in kept[0][0]}

    def _results(self, model: ir.Model) -> Iterator[tuple[dict[str, np.ndarray], int]]:
        session = session_of(with_outputs(model, steady_values(self._model)), optimised=True)
        for batch in self.samples.batches(lambda size: 2 <= size <= 4):
            found = run_session(session, as_feeds(batch.inputs))
            yield {name: y.astype(np.float32) for name, y in found.items()}, batch.samples


def steady_values(model: ir.Model) -> list[str]:
    """The last floats on the way to each output whose rows keep their places under rounding."""
    data, picked = on_data(model), after_selection(model)
    pending, found = [value for value in model.graph.outputs if value in data], dict[str, None]()
    visited = set(pending)
    for value in pending:
        if value.dtype == ir.DataType.FLOAT and value.name not in picked:
            found[value.name or ""] = None
        elif producer := value.producer():
            sources = [v for v in dict.fromkeys(producer.inputs) if v in data and v not in visited]
            visited.update(filter(None, sources))
            pending += filter(None, sources)
    return list(found)


class Top1(Measure):
    """Against the labels, or else the float graph's winners."""

    def __init__(self, samples: Samples, max_drop: float, scores: Scores) -> None:
        super().__init__(samples, max_drop)
        self._scores = scores

    def of(self, quantised: ir.Model) -> Budget:
        scores, labels, losses = self._scores, self._scores.labels, []
        results = by_sample(quantised, self.samples, scores.output)
        for index, (y, old) in enumerate(zip(results, scores.winners, strict=True)):
            if labels is None:
                losses.append(100 * float(np.mean(winners_in(y) != old)))
            else:
                losses.append(
                    100 * (int(old == labels[index]) - int(winners_in(y) == labels[index]))
                )
        name = "agreement" if labels is None else "top-1"
        return self._budget(name, np.mean(losses), losses, len(losses))  # type: ignore[arg-type]


class Both(Measure):
    """The one that drops further."""

    def __init__(self, *measures: Measure) -> None:
        super().__init__(measures[0].samples, measures[0].max_drop)
        self._measures = measures
        self.sees_selected_rows = all(measure.sees_selected_rows for measure in measures)

    def of(self, quantised: ir.Model) -> Budget:
        return max((measure.of(quantised) for measure in self._measures), key=lambda x: x.drop)


class TaskFigure(Measure):
    """A metric of the whole file. `whole` puts the steps of its pipeline around a network."""

    def __init__(
        self,
        samples: Samples,
        max_drop: float,
        model: ir.Model,
        task: Measurement,
        whole: Callable[[ir.Model], ir.Model],
    ) -> None:
        super().__init__(samples, max_drop)
        self._task, self._whole = task, whole
        self._samples = replace(task.samples, order=samples.order)
        self._expected = self._answers(model)
        self.is_defined = task.drop(self._expected, self._expected) is not None

    def of(self, quantised: ir.Model) -> Budget:
        expected, found = self._expected, self._answers(quantised)
        name, drop = self._task.drop(expected, found) or ("", 0)
        groups = (self._task.drop(expected[i::_GROUPS], found[i::_GROUPS]) for i in range(_GROUPS))
        return self._budget(name, drop, [group[1] for group in groups if group], len(found))

    def _answers(self, model: ir.Model) -> list:
        session = session_of(self._whole(model), optimised=True)
        return self._task.answers_of(partial(run_session, session), self._samples)
