"""Which samples judge the accuracy budget, and by what measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from ..core._errors import ExportError
from ..graph._pipeline import Pipeline
from ..graph._specs import tensor_specs
from ..load._samples import Samples
from ..metrics._task import Measurement, MetricName
from ._measures import Both, LostVariance, Measure, TaskFigure, Top1
from ._scores import find_scores

MOST_CALIBRATION, LEAST_CALIBRATION = 256, 32
DEFAULT_DROP = 1.0  # points of the outputs' variance
_DEFAULT_DROPS = {"map": 5.0, "miou": 3.0}  # against the model's own answers
_LEAST_JUDGED, _MOST_JUDGED = 16, 128  # by a measure other than top-1, and by default


@dataclass
class Task:
    """What the file is for. `whole` puts the steps of its pipeline around a network."""

    metric: MetricName | None = None  # none where neither user nor pipeline says
    pipeline: Pipeline = field(default_factory=Pipeline)
    whole: Callable[[ir.Model], ir.Model] = lambda model: model
    samples: Samples | None = None  # as the file takes them, if not as the network does
    names: dict[int, str] = field(default_factory=dict)


def split_for(
    samples: Samples, max_drop: float | None, metric: MetricName | None
) -> tuple[Samples, Samples]:
    """The samples that calibrate, and those that judge."""
    if max_drop is None:
        if len(samples) < 2:
            raise ExportError(
                "Ranges from one sample would clip the next, and none is left to judge them. Give "
                f"--data with {LEAST_CALIBRATION} or more."
            )
        unseen, rest = samples.split(min(max(len(samples) // 3, 1), _MOST_JUDGED))
        return rest.split(MOST_CALIBRATION)[0], unseen
    # With no loss in n samples, the true loss is below 3 / n at 95% confidence.
    needed = math.ceil(300 / max_drop) if metric in (None, "top1") else _LEAST_JUDGED
    if len(samples) < needed + LEAST_CALIBRATION:
        raise ExportError(
            f"The data is too little to tell a drop of {max_drop:g} points: that takes {needed:,} "
            f"samples, and {LEAST_CALIBRATION} more to calibrate on, but there are "
            f"{len(samples):,}. Give more data or a larger --max-drop, or leave that out for the "
            "default budget."
        )
    count = min(MOST_CALIBRATION, len(samples) - needed, max(len(samples) // 2, LEAST_CALIBRATION))
    return samples.split(count)


def measure_for(
    model: ir.Model, unseen: Samples, max_drop: float | None, task: Task, notes: list[str]
) -> Measure:
    if max_drop is None:
        if isinstance(task.metric, str) and task.metric in _DEFAULT_DROPS:
            figure = _figure(model, unseen, _DEFAULT_DROPS[task.metric], task, labelled=False)
            if figure.is_defined:
                return figure
            notes.append("The model finds no object in the unseen samples, so they give no mAP.")
        return LostVariance(unseen, DEFAULT_DROP, model)
    if task.metric not in (None, "top1"):
        if not (figure := _figure(model, unseen, max_drop, task, labelled=True)).is_defined:
            raise ExportError("--max-drop needs pictures with objects in them, for an mAP.")
        return figure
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
    return TaskFigure(unseen, max_drop, model, measurement, task.whole)
