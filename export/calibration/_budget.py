"""Which samples judge the accuracy budget, and by what measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ..core._errors import ExportError
from ..graph._pipeline import Pipeline
from ..graph._specs import tensor_specs
from ..load._samples import Samples
from ..metrics._task import Measurement, MetricName
from ..report import Budget
from ._bound import needed_for
from ._measures import Both, Detections, LostVariance, Measure, TaskFigure, Top1
from ._scores import find_scores

MOST_CALIBRATION, LEAST_CALIBRATION = 256, 32
DEFAULT_DROP = 1.0  # points of the outputs' variance
_DEFAULT_DROPS = {"map": 5.0, "miou": 3.0}  # against the model's own answers
_LEAST_JUDGED, _MOST_JUDGED = 16, 128  # by a measure other than top-1, and by default
_RANKING = 5  # one in so many of the samples that do not judge


@dataclass
class Task:
    """What the file is for. `whole` puts the steps of its pipeline around a network."""

    metric: MetricName | None = None  # none where neither user nor pipeline says
    pipeline: Pipeline = field(default_factory=Pipeline)
    whole: Callable[[ir.Model], ir.Model] = lambda model: model
    samples: Samples | None = None  # as the file takes them, if not as the network does
    names: dict[int, str] = field(default_factory=dict)


class Split(NamedTuple):
    calibration: Samples
    ranking: Samples  # of the layers by harm, which on other samples shows clipping too
    judging: Samples  # whatever were fitted to these would lose more on fresh ones


def split_for(samples: Samples, max_drop: float | None, metric: MetricName | None) -> Split:
    count = len(samples)
    if max_drop is None:
        if count < 2:
            raise ExportError(
                "Ranges from one sample would clip the next, and none is left to judge them. Give "
                f"--data with {LEAST_CALIBRATION} or more."
            )
        judged = count // 2 if metric == "map" else min(max(count // 3, 1), _MOST_JUDGED)
    else:
        needed = needed_for(max_drop) if metric in (None, "top1") else _LEAST_JUDGED
        if count < needed + LEAST_CALIBRATION:
            raise ExportError(
                f"The data is too little to tell a drop of {max_drop:g} points: that takes "
                f"{needed:,} samples, and {LEAST_CALIBRATION} more to calibrate on, but there are "
                f"{count:,}. Give more data or a larger --max-drop, or leave that out for the "
                "default budget."
            )
        judged = count - min(max((count - needed) // 2, LEAST_CALIBRATION), MOST_CALIBRATION)
    judging, rest = samples.split(judged)
    if len(rest) < 2 * _RANKING:
        return Split(rest, rest, judging)
    ranking, rest = rest.split(len(rest) // _RANKING)
    return Split(rest.split(MOST_CALIBRATION)[0], ranking, judging)


def advice_for(budget: Budget, samples: int) -> str:
    """For a budget that does not hold, with so many samples in all."""
    if budget.bound is None or budget.drop >= budget.max_drop:
        return f"Give --data with {LEAST_CALIBRATION} or more. " * (samples < LEAST_CALIBRATION)
    doubt = (budget.bound - budget.drop) / (budget.max_drop - budget.drop)
    needed = max(math.ceil(samples * doubt**2), LEAST_CALIBRATION)
    return f"These samples are too few to tell. Give --data with {needed:,} or more. "


def measure_for(
    model: ir.Model, unseen: Samples, max_drop: float | None, task: Task, notes: list[str]
) -> Measure:
    if max_drop is None:
        if isinstance(task.metric, str) and task.metric in _DEFAULT_DROPS:
            return _figure(model, unseen, _DEFAULT_DROPS[task.metric], task, labelled=False)
        return LostVariance(unseen, DEFAULT_DROP, model)
    if task.metric not in (None, "top1"):
        return _figure(model, unseen, max_drop, task, labelled=True)
    scores = find_scores(model, unseen, is_stated=task.metric == "top1")
    if scores.unclear and unseen.labels is not None:
        notes.append(f"The budget is in agreement with the model, as {scores.unclear}.")
    top1 = Top1(unseen, max_drop, scores)
    if not scores.may_be_numbers:
        return top1
    notes.append(
        f"{scores.output} may be class scores or a regression, so the budget holds both for "
        "agreement and for its variance. For scores, give labels or --metric top1."
    )
    return Both(top1, LostVariance(unseen, max_drop, model))


def _figure(
    model: ir.Model, unseen: Samples, max_drop: float, task: Task, labelled: bool
) -> TaskFigure:
    assert task.metric is not None
    outputs, samples = tensor_specs(task.whole(model).graph.outputs), task.samples or unseen
    measurement = Measurement(task.metric, task.pipeline, samples, outputs, task.names, labelled)
    if task.metric != "map":
        return TaskFigure(unseen, max_drop, model, measurement, task.whole)
    figure, needed = Detections(unseen, max_drop, model, measurement), needed_for(max_drop)
    if figure.objects < needed:
        count = math.ceil(len(samples) * needed / max(figure.objects, 1))
        raise ExportError(
            f"The data is too little to tell a drop of {max_drop:g} points of mAP: that takes "
            f"{needed:,} objects, but the {len(unseen):,} pictures that judge have "
            f"{figure.objects:,}. Give --data with {count:,} such pictures or more, or pictures "
            "with more objects, or a larger --max-drop."
        )
    return figure
