"""Chooses a metric, finds its labels, and streams the samples through model and artifact."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..core._errors import ExportError, explained
from ..core._progress import step
from ..graph._pipeline import MASK, Fit, Pipeline
from ..load._annotations import IGNORED, Objects, Truth, true_boxes, true_masks
from ..load._fit import Size, placement, prepared
from ..load._images import open_picture
from ..load._inputs import as_feeds
from ..load._model import load_function
from ..load._samples import Batch, Samples
from ..load._torch_model import Model, inference_copy, run_model
from ..parity._pipeline import classes_in, foreground_threshold
from ..parity._sizes import Sizes
from ..parity._task import TaskFigures, accuracy_of
from ..report import Drawing, ParityReport, Task, TensorSpec
from ..runtimes._backend import Arrays, Backend
from ._boxes import MeanAveragePrecision, objects_in
from ._drawings import drawn
from ._masks import MeanIoU
from ._metric import Metric
from ._vectors import Cosine, UsersFunction

METRICS = ("top1", "map", "miou", "cosine")
MetricName = str | Callable[[Any, Any], Any]
Answer = tuple[int, Arrays]  # a sample's index, and its outputs
_DRAWN = 4


def resolve_metric(metric: MetricName | None, pipeline: Pipeline) -> MetricName | None:
    """One of METRICS or a function. None leaves the figures to parity."""
    if metric is None:
        usual = "top1" if pipeline.fit else None
        return "map" if pipeline.nms else "miou" if pipeline.mask_classes else usual
    if callable(metric):
        return metric
    if ":" in metric:
        return load_function(metric)
    if (name := metric.lower().replace("-", "")) not in METRICS:
        raise ExportError(f"--metric must be {', '.join(METRICS)} or FILE.py:FUNCTION: {metric!r}.")
    if (name == "map") != bool(pipeline.nms) or (pipeline.mask_classes and name != "miou"):
        raise ExportError("--metric map goes with --nms, and miou with --mask.")
    return name


@dataclass
class Measurement:
    """Made before any work, so that labels which cannot be read are refused at once."""

    metric: MetricName
    pipeline: Pipeline
    samples: Samples
    outputs: list[TensorSpec]
    names: Mapping[int, str]  # of the model's classes
    reads_labels: bool = True

    def __post_init__(self) -> None:
        pipeline, files, source = self.pipeline, self.samples.files, self.samples.source
        # Answers are in the picture's pixels, or else in those of the input that this made of it.
        self._in_picture = bool(pipeline.fit and (pipeline.nms or pipeline.mask_classes))
        self._fit: Fit | None = None if self._in_picture else pipeline.fit or self.samples.fit
        self._has_pictures = bool(files and (self._in_picture or self._fit))
        self._classes, self._output = pipeline.mask_classes, ""
        if self.metric == "miou" and not self._classes:
            spec = self._shaped(4, "(batch, classes, height, width)")
            self._classes, self._output = int(spec.shape[1]), spec.name
        elif self.metric == "cosine":
            self._output = self._shaped(2, "(batch, features)").name
        self._truth: Truth | None = None
        if not self.reads_labels:
            return
        if self._has_pictures and pipeline.nms and source:
            self._truth = true_boxes(source, files, pipeline.nms, self.names)
        elif self._has_pictures and self._classes:
            self._truth = true_masks(files, self._classes)

    def _shaped(self, axes: int, shape: str) -> TensorSpec:
        for spec in self.outputs:
            if len(spec.shape) == axes and "float" in spec.dtype and isinstance(spec.shape[1], int):
                return spec
        outputs = ", ".join(map(str, self.outputs))
        raise ExportError(f"--metric {self.metric} needs an output of {shape}, unlike {outputs}.")

    def run(self, model: Model, runtime: Backend, report: ParityReport) -> None:
        """`model` prepares pictures by its own transform."""
        samples, metric = self.samples, self._new_metric()
        figures: dict[str, TaskFigures] = defaultdict(TaskFigures)
        worst: list[tuple[float, int, list[Arrays]]] = []
        with step("Measuring the task's figure") as done:
            for count, (index, answers) in enumerate(self._answers(model, runtime, figures), 1):
                if metric:
                    difference = metric.add(*answers, self._target(index))  # type: ignore[call-arg, arg-type]
                    worst = heapq.nlargest(_DRAWN, [*worst, (difference, -index, answers)])
                done(count / len(samples))
        if self.pipeline.fit and figures:
            report.accuracy = accuracy_of(figures, samples)[0]
            for output in (output for output in report.outputs if output.name in figures):
                own = figures[output.name]
                output.top1_agreement, output.worst_cosine = own.agreement, own.worst_cosine
        if metric and (scores := metric.scores()):
            has_labels = self._truth or (callable(self.metric) and samples.labels is not None)
            report.task = Task(scores, len(samples), bool(has_labels))
            if self._has_pictures and (self.pipeline.nms or self._classes):
                report.task.drawings = [self._drawing(-index, pair) for _, index, pair in worst]
        elif metric:
            report.notes.append("No mAP is given, as no picture has an object.")
        if samples.files and not self._has_pictures and (self.pipeline.nms or self._classes):
            report.notes.append(
                "No labels were read: it is unknown where your transform puts them."
            )

    def answers_of(self, run: Callable[[Arrays], Arrays], samples: Samples) -> list[Answer]:
        """Those of one graph, for `metric_of`."""
        found = []
        for batch in samples.batches():
            rows = self._by_sample(batch, [run(as_feeds(batch.inputs))])
            found += [(index, answers[0]) for index, answers in rows]
        return found

    def metric_of(self, exact: list[Answer], rounded: list[Answer]) -> Metric:
        metric = self._new_metric()
        assert metric is not None
        for (index, own), (_, other) in zip(exact, rounded, strict=True):
            metric.add(own, other, self._target(index))
        return metric

    @property
    def has_truth(self) -> bool:
        return self._truth is not None

    def objects_in(self, exact: list[Answer]) -> int:
        """How many a detector is to find."""
        truths = (self._target(n) if self._truth else objects_in(y)[0] for n, y in exact)
        return sum(len(truth.labels) - int(np.sum(truth.crowds)) for truth in truths)

    def _new_metric(self) -> Metric | None:
        if callable(self.metric):
            return UsersFunction(self.metric)
        if self.metric == "map":
            return MeanAveragePrecision()
        if self.metric == "miou":
            return MeanIoU(self._classes)
        return Cosine(self._output) if self.metric == "cosine" else None

    def _answers(
        self, model: Model, runtime: Backend, figures: dict[str, TaskFigures]
    ) -> Iterator[tuple[int, list[Arrays]]]:
        module = inference_copy(model)
        for batch in self.samples.batches(Sizes(runtime).takes_batch):
            with explained("The model fails on the data"):
                own = as_feeds(run_model(module, batch.inputs))
            found = runtime.run(as_feeds(batch.inputs))
            names = list(own) if own.keys() <= found.keys() else runtime.outputs
            pair = [dict(zip(names, own.values(), strict=False)), {n: found[n] for n in names}]
            for name in () if self.pipeline.nms else _batched(batch, pair[0]):
                expected, actual = (side[name][: batch.samples] for side in pair)
                figures[name].add(actual, expected, batch.labels)
            yield from self._by_sample(batch, pair)

    def _by_sample(
        self, batch: Batch, sides: Sequence[Arrays]
    ) -> Iterator[tuple[int, list[Arrays]]]:
        batched = _batched(batch, sides[0])
        if self.metric == "miou" and self._output:
            x = next(iter(batch.inputs.values()))
            size = self._frame(x.shape[1:3]) if self.pipeline.fit else x.shape[-2:]  # type: ignore[arg-type]
            raw = [torch.tensor(side[self._output]).float() for side in sides]
            scores = (F.interpolate(y, size, mode="bilinear") for y in raw)
            threshold, batched = foreground_threshold(raw[0]), [MASK]
            sides = [{MASK: classes_in(y, threshold).numpy()} for y in scores]
        for row, index in enumerate(batch.indices):
            yield index, [{n: y[row] if n in batched else y for n, y in x.items()} for x in sides]

    def _frame(self, picture: Size) -> tuple[int, ...]:
        assert self._fit is not None
        return tuple(self._fit.size or placement(self._fit, picture)[0])

    def _target(self, index: int) -> Any:
        if self._truth is None:
            labels = self.samples.labels
            return int(labels[index]) if callable(self.metric) and labels is not None else None
        width, height = open_picture(self.samples.files[index], 1).size
        truth = self._truth(index, (height, width))
        if self._fit is None:
            return truth
        (resized, (top, left)), frame = (
            placement(self._fit, (height, width)),
            self._frame((height, width)),
        )
        if isinstance(truth, Objects):
            boxes = truth.boxes * (2 * resized[::-1]) / (2 * (width, height)) - 2 * (left, top)
            boxes = boxes.clip(0, 2 * frame[::-1])
            seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
            crowds = truth.crowds[seen] if len(truth.crowds) else truth.crowds
            return Objects(boxes[seen], truth.labels[seen], crowds)
        mask = F.interpolate(torch.tensor(truth)[None, None].float(), resized, mode="nearest-exact")
        edges = -left, left + frame[1] - resized[1], -top, top + frame[0] - resized[0]
        return F.pad(mask[0, 0], edges, value=IGNORED).long().numpy()

    def _drawing(self, index: int, answers: list[Arrays]) -> Drawing:
        picture = open_picture(file := self.samples.files[index], 1)
        if self._fit:
            pixels = prepared(replace(self._fit, mean=[0.0] * 3, std=[1.0] * 3), picture)
            picture = Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).numpy())
        return Drawing(Path(file).name, drawn(picture, answers, self.names))


def _batched(batch: Batch, outputs: Arrays) -> list[str]:
    size = len(np.atleast_1d(next(iter(batch.inputs.values()))))
    return [name for name, y in outputs.items() if y.shape[:1] == (size,)]
