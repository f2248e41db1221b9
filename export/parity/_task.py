"""The figures that a task is judged by: top-1, top-5, agreement and cosine similarity."""

import numpy as np

from ..core._errors import listing
from ..load._samples import Samples
from ..report import Accuracy


class TaskFigures:
    """Of one output, if it is shaped (samples, classes) or (samples, features)."""

    def __init__(self) -> None:
        self.samples = self.agreeing = self.classes = 0
        self.worst_cosine: float | None = None
        self._hits = np.zeros((2, 2))  # (model, artifact) by (top-1, top-5)

    def add(self, actual: np.ndarray, expected: np.ndarray, labels: np.ndarray | None) -> None:
        is_scores = expected.ndim == 2 and expected.shape[1] > 1 and expected.dtype.kind == "f"
        if not (is_scores and expected.size and actual.shape == expected.shape):
            return
        self.samples, self.classes = self.samples + len(expected), expected.shape[1]
        self.agreeing += int((actual.argmax(1) == expected.argmax(1)).sum())
        a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (actual, expected))
        norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        cosines = np.divide((a * b).sum(1), norms, out=(a == b).all(1) * 1.0, where=norms > 0)
        self.worst_cosine = min(
            float(cosines.min()), 1 if self.worst_cosine is None else self.worst_cosine
        )
        if labels is not None and len(labels) == len(expected):
            for hits, scores in zip(self._hits, (expected, actual), strict=True):
                right = np.argsort(-scores, axis=1, kind="stable")[:, :5] == labels[:, None]
                hits += right[:, 0].sum(), right.sum()

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.samples if self.samples else None

    def accuracy(self, output: str) -> Accuracy:
        model, artifact = (self._hits / self.samples).tolist()
        return Accuracy(output, self.samples, model[0], artifact[0], model[1], artifact[1])


def unclear_labels(samples: Samples, classes: int) -> str:
    """Why the labels cannot be the classes of an output that has so many, if they cannot."""
    if samples.labels is None:
        return "the data has no labels"
    if samples.classes and len(samples.classes) != classes:
        return (
            f"the data has {len(samples.classes):,} class folders and the model {classes:,} "
            "classes, so it is unclear which is which. Add an empty folder for each missing class"
        )
    if not 0 <= samples.labels.min() <= samples.labels.max() < classes:
        span = f"{samples.labels.min()} to {samples.labels.max()}"
        return f"the labels run from {span}, and the model has {classes:,} classes"
    return ""


def accuracy_of(figures: dict[str, TaskFigures], samples: Samples) -> tuple[Accuracy | None, str]:
    """That of the first output that the labels fit, and what the user should know of it."""
    if samples.labels is None:
        return None, ""
    scores = {name: found for name, found in figures.items() if found.samples == len(samples)}
    reasons = {name: unclear_labels(samples, found.classes) for name, found in scores.items()}
    name = next((name for name, reason in reasons.items() if not reason), None)
    if name is None:
        reason = next(iter(reasons.values()), "no output is shaped (samples, classes)")
        return None, f"No accuracy is given: {reason}."
    order = (
        f"Classes are numbered as by ImageFolder, sorted as text: {listing(samples.classes, 12)}."
    )
    return scores[name].accuracy(name), order if samples.classes else ""
