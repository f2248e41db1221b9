"""What each metric does."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..report import TaskScore
from ..runtimes._backend import Arrays


class Metric(ABC):
    """It sees one sample at a time. Without a `truth`, the model's own answer stands in."""

    @abstractmethod
    def add(self, model: Arrays, artifact: Arrays, truth: Any) -> float:
        """Returns how far the two answers differ, to rank the samples by."""

    @abstractmethod
    def scores(self) -> list[TaskScore]:
        """Empty if the samples allow no figure."""

    @abstractmethod
    def drops(self, subsets: np.ndarray) -> tuple[str, np.ndarray]:
        """Its name, and the points that the artifact loses on each row's choice of the samples."""
