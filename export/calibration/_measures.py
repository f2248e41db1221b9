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
from ..metrics._task import Answer, Measurement
from ..passes.pipeline._attach import with_pipeline
from ..report import Budget
from ..runtimes._onnxruntime import run_session, session_of, with_outputs
from ._bound import upper_bound
from ._scores import Scores, by_sample, winners_in
from ._variance import Variance

VARIANCE = "the outputs' variance"
_KEPT_VALUES = 2**26  # of the float graph's results
_GROUPS = 64  # of samples, each of which is left out in turn
_THRESHOLDS = np.linspace(-0.8, 0.8, 5)  # the middles of five parts of a window
_WINDOW = 0.25  # of the objects, on either side of a detector's threshold


class Measure(ABC):
    sees_selected_rows = True
    power = 2  # of the drop that follows the harm: a count of changed answers goes with its root

    def __init__(self, samples: Samples, max_drop: float) -> None:
        self.samples, self.max_drop = samples, max_drop

    @abstractmethod
    def of(self, quantised: ir.Model) -> Budget: ...

    def _budget(self, name: str, drop: float, losses: np.ndarray, bound: float, n: int) -> Budget:
        error = np.std(losses, ddof=1) / math.sqrt(len(losses)) if len(losses) > 1 else 0
        drop = round(float(drop), 9)
        return Budget(self.max_drop, name, drop, float(error), n, max(round(bound, 9), drop))


class LostVariance(Measure):
    """Of the output that loses most. One that is sorted or whole is judged by what it came from."""

    sees_selected_rows, power = False, 1

    def __init__(self, samples: Samples, max_drop: float, model: ir.Model) -> None:
        """`model` is read at the first measurement, so it may be equalised until then."""
        super().__init__(samples, max_drop)
        self._model = model

    def of(self, quantised: ir.Model) -> Budget:
        expected, variances = self._reference
        rows = []
        for (exact, samples), (found, _) in zip(expected, self._results(quantised), strict=False):
            lost = [_lost(own, found[n], exact[n], samples) for n, own in variances.items()]
            rows += list(np.concatenate(lost, 1))
        parts = 100 * len(rows) * np.array(rows).T
        bounds = list(map(upper_bound, parts))
        worst = parts[np.argmax(bounds)]
        return self._budget(VARIANCE, worst.mean(), worst, max(bounds), len(rows))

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


def _lost(variance: Variance, found: np.ndarray, exact: np.ndarray, samples: int) -> np.ndarray:
    """A row for each sample. They share it alike if the first axis is not theirs."""
    if exact.shape[:1] != (samples,):
        return np.tile(variance.lost(found, exact) / samples, (samples, 1))
    return np.array([variance.lost(found[n : n + 1], exact[n : n + 1]) for n in range(samples)])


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
        lost = np.array(losses)
        return self._budget(name, lost.mean(), lost, upper_bound(lost, worst=100), len(lost))


class Both(Measure):
    """The one that may drop further."""

    def __init__(self, *measures: Measure) -> None:
        super().__init__(measures[0].samples, measures[0].max_drop)
        self._measures = measures
        self.sees_selected_rows = all(measure.sees_selected_rows for measure in measures)

    def of(self, quantised: ir.Model) -> Budget:
        budgets = (measure.of(quantised) for measure in self._measures)
        return max(budgets, key=lambda budget: budget.spent)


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
        self._least = 0.0  # that a group may lose, even if none of these did
        self.power = 1 if task.metric == "cosine" else 2
        # The jackknife: what each group adds to a figure that is no mean over the samples.
        groups = min(len(samples), _GROUPS)
        self._subsets = np.arange(len(samples)) % groups != np.arange(-1, groups)[:, None]

    def of(self, quantised: ir.Model) -> Budget:
        name, drops = self._drops(self._answers(quantised))
        drop, groups = drops[0], len(drops) - 1
        losses = groups * drop - (groups - 1) * drops[1:]
        bound = upper_bound(losses, least=self._least)
        if callable(self._task.metric):  # it may be better high or low, so any change counts
            drop, bound = abs(drop), max(bound, upper_bound(-losses))
        return self._budget(name, drop, losses, bound, len(self.samples))

    def _drops(self, found: list[Answer]) -> tuple[str, np.ndarray]:
        return self._task.metric_of(self._expected, found).drops(self._subsets)

    def _answers(self, model: ir.Model) -> list[Answer]:
        session = session_of(self._whole(model), optimised=True)
        return self._task.answers_of(partial(run_session, session), self._samples)


class Detections(TaskFigure):
    """mAP. Few objects cross any one threshold, so it is the mean over some around the file's.

    That is where the model's own answers are the labels. True labels do not move with it.
    """

    def __init__(
        self, samples: Samples, max_drop: float, model: ir.Model, task: Measurement
    ) -> None:
        nms = task.pipeline.nms
        assert nms is not None
        lower = replace(task.pipeline, nms=replace(nms, score=nms.score / 2))
        whole = partial(with_pipeline, pipeline=lower, outputs={})
        super().__init__(samples, max_drop, model, task, whole)
        own = _above(self._expected, nms.score)
        self.objects = task.objects_in(own)
        self._least = 100 * (len(self._subsets) - 1) / max(self.objects, 1)  # one object
        self._thresholds = [nms.score]
        if self.objects and not task.has_truth:
            scores = np.concatenate([y["scores"][: y["count"]] for _, y in self._expected])
            reach, sides = int(_WINDOW * self.objects), (scores > nms.score, scores <= nms.score)
            gaps = (np.sort(np.abs(scores[side] - nms.score)) for side in sides)
            width = min([nms.score / 2, *(gap[reach] for gap in gaps if reach < len(gap))])
            self._thresholds = (nms.score + width * _THRESHOLDS).tolist()

    def _drops(self, found: list[Answer]) -> tuple[str, np.ndarray]:
        pairs = (
            (_above(self._expected, least), _above(found, least)) for least in self._thresholds
        )
        drops = [self._task.metric_of(*pair).drops(self._subsets) for pair in pairs]
        return drops[0][0], np.mean([each for _, each in drops], 0)


def _above(answers: list[Answer], score: float) -> list[Answer]:
    """The rows are sorted, and no box suppresses one with a higher score."""
    return [(index, {**y, "count": (y["scores"] > score).sum()}) for index, y in answers]
