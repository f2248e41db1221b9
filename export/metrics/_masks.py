"""Mean intersection over union and Dice, over all pixels, by torchmetrics."""

from typing import Any

import numpy as np
import torch

from ..graph._pipeline import MASK
from ..load._annotations import IGNORED
from ..report import TaskScore
from ..runtimes._backend import Arrays
from ._metric import Metric


class MeanIoU(Metric):
    """A class counts if either side has it. Of a single map, only the foreground does."""

    def __init__(self, classes: int) -> None:
        from torchmetrics import classification as library

        self._labelled, self._classes = False, classes
        self._counts: list[list[np.ndarray]] = []  # for each sample and side
        task: dict[str, Any] = {"task": "binary", "ignore_index": IGNORED, "validate_args": False}
        task |= (
            {"task": "multiclass", "num_classes": classes, "average": "macro"}
            if classes > 1
            else {}
        )
        self._metrics: list[list[Any]] = [
            [kind(**task) for _ in range(2)] for kind in (library.JaccardIndex, library.F1Score)
        ]

    def add(self, model: Arrays, artifact: Arrays, truth: np.ndarray | None) -> float:
        self._labelled = truth is not None
        target = torch.tensor(model[MASK] if truth is None else truth, dtype=torch.int64)
        for pair in self._metrics:
            for metric, answer in zip(pair, (model, artifact), strict=True):
                metric.update(torch.tensor(answer[MASK], dtype=torch.int64)[None], target[None])
        self._counts.append([self._overlaps(x[MASK], target.numpy()) for x in (model, artifact)])
        return float(np.mean(model[MASK] != artifact[MASK])) + 1e-9 * len(np.unique(model[MASK]))

    def scores(self) -> list[TaskScore]:
        figures = ([100 * float(metric.compute()) for metric in pair] for pair in self._metrics)
        return [
            TaskScore(name, model if self._labelled else None, artifact)
            for name, (model, artifact) in zip(("mIoU", "Dice"), figures, strict=True)
        ]

    def drops(self, subsets: np.ndarray) -> tuple[str, np.ndarray]:
        shared, either = np.einsum("kn,nsac->aksc", subsets, np.array(self._counts))
        means = (shared / np.maximum(either, 1)).sum(2) / np.maximum((either > 0).sum(2), 1)
        means[~either.any(2)] = 1  # with no foreground, and none found
        return "mIoU", 100 * (means[:, 0] - means[:, 1])

    def _overlaps(self, answer: np.ndarray, target: np.ndarray) -> np.ndarray:
        """For each class, the pixels of the intersection and those of the union."""
        answer, target = (x[target != IGNORED] for x in (answer, target))
        shared, found, wanted = (
            np.bincount(x, minlength=max(self._classes, 2))[-self._classes :]
            for x in (answer[answer == target], answer, target)
        )
        return np.stack([shared, found + wanted - shared])
