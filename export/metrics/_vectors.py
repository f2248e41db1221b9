"""Figures for embeddings, and the user's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..core._errors import ExportError, explained
from ..load._annotations import Objects
from ..report import TaskScore
from ..runtimes._backend import Arrays
from ._metric import Metric

_MOST_NEIGHBOURS = 4096  # samples that are held in memory


class Cosine(Metric):
    def __init__(self, output: str) -> None:
        self._output, self._cosines = output, list[float]()
        self._kept: list[torch.Tensor] = []

    def add(self, model: Arrays, artifact: Arrays, truth: Any) -> float:
        pair = torch.tensor(
            np.stack([x[self._output] for x in (model, artifact)]), dtype=torch.float64
        )
        pair = F.normalize(pair, dim=1)
        cosine = float(pair[0] @ pair[1])
        self._cosines.append(cosine)
        self._kept += [pair] * (len(self._kept) < _MOST_NEIGHBOURS)
        return 1 - cosine

    def scores(self) -> list[TaskScore]:
        found = [TaskScore("mean cosine", None, float(np.mean(self._cosines)), is_percent=False)]
        if len(self._kept) > 2:
            own, other = ((x @ x.T).fill_diagonal_(-2) for x in torch.stack(self._kept, 1))
            # Of two equal samples, either is the nearest.
            same = own.gather(1, other.argmax(1, keepdim=True))[:, 0] >= own.amax(1) - 1e-9
            found.append(
                TaskScore("same nearest neighbour", None, 100 * float(same.double().mean()))
            )
        return found

    def drops(self, subsets: np.ndarray) -> tuple[str, np.ndarray]:
        return "mean cosine", 100 * (1 - subsets @ np.array(self._cosines) / subsets.sum(1))


class UsersFunction(Metric):
    """The mean of `function(outputs, target)`."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function, self._name = function, getattr(function, "__name__", "metric")
        self._pairs: list[list[float]] = []

    def add(self, model: Arrays, artifact: Arrays, truth: Any) -> float:
        if isinstance(truth, Objects):
            truth = {"boxes": truth.boxes, "labels": truth.labels}
        fix = "It takes one sample's outputs by name and its target, and returns a number."
        with explained(f"The metric {self._name} failed", fix):
            target = model if truth is None else truth
            pair = [float(self._function(answer, target)) for answer in (model, artifact)]
        if not all(map(math.isfinite, pair)):
            raise ExportError(f"The metric {self._name} gave {pair[0]} and {pair[1]}. {fix}")
        self._pairs.append(pair)
        return abs(pair[0] - pair[1])

    def scores(self) -> list[TaskScore]:
        model, artifact = np.mean(self._pairs, 0).tolist()
        return [TaskScore(self._name, model, artifact, is_percent=False)]

    def drops(self, subsets: np.ndarray) -> tuple[str, np.ndarray]:
        return self._name, subsets @ np.subtract(*np.transpose(self._pairs)) / subsets.sum(1)
