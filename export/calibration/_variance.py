"""How much of an output's variance an error makes up. It needs no labels, and few samples.

A tenth of the output's spread, as an error, is one point of its variance.
"""

import math
from collections.abc import Sequence

import numpy as np

_LEADING = 8
MANY_CLASSES = 32  # from here on, a winner stands out from the largest of as many normal values
_COORDINATES = 8  # values beyond it are on another scale than scores


class Variance:
    """Of one output, from the float graph's results for each batch.

    Scores from 0 to 1 beside coordinates, as in a detector's rows, are a part of their own. Where
    one of many classes wins, the leading scores decide, so they count as much as all together.
    """

    def __init__(self, results: Sequence[np.ndarray]) -> None:
        results = [y for y in map(_finite, results) if y.size]
        self._parts = _parts(results)
        self._leads = len(self._parts) == 1 and _has_winners(results)
        sums = np.zeros((3, len(self._parts)))
        for y in results:
            for part, weights in enumerate(self._weights(y)):
                weighted = weights * y.astype(np.float64)
                sums[:, part] += weights.sum(), weighted.sum(), (weighted * y).sum()
        spread = sums[2] - sums[1] ** 2 / np.maximum(sums[0], 1)  # the mean tells nothing
        self._signal = np.maximum(spread, 1e-8 * sums[2] + 1e-30)

    def lost(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each part, this batch's contribution to the share that is lost."""
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.square(np.where(np.isfinite(expected), actual - expected, 0), dtype="f8")
            sums = np.array([(w * errors).sum() for w in self._weights(_finite(expected))])
        return np.nan_to_num(sums / self._signal, nan=1, posinf=1)

    def importance(self, expected: np.ndarray) -> np.ndarray:
        """What a squared error of 1 in each place would add to it."""
        parts = zip(self._weights(_finite(expected)), self._signal, strict=True)
        return np.isfinite(expected) * sum(weights / signal for weights, signal in parts)

    def _weights(self, y: np.ndarray) -> list[np.ndarray]:
        if not (self._leads and y.size):
            return [np.broadcast_to(part, y.shape) for part in self._parts]
        axis = _class_axis(y)
        least = np.partition(y, -_LEADING, axis).take([-_LEADING], axis)
        return [1 + (y >= least) * np.float32(y.shape[axis] / _LEADING)]


def stands_out(scores: np.ndarray, axis: int) -> bool:
    leads = (scores.max(axis) - scores.mean(axis)) / (scores.std(axis) + 1e-30)
    return bool(np.median(leads) >= math.sqrt(2 * math.log(scores.shape[axis])))


def _finite(y: np.ndarray) -> np.ndarray:
    return np.nan_to_num(y, posinf=0, neginf=0)


def _class_axis(y: np.ndarray) -> int:
    return -1 if y.ndim == 3 else 1


def _has_winners(results: list[np.ndarray]) -> bool:
    """An outlying channel of a hidden state stands out too, but it is always the same."""
    if not results or results[0].ndim < 2:
        return False
    axis = _class_axis(results[0])
    sizes = {y.shape[axis] for y in results}
    if len(sizes) > 1 or (classes := sizes.pop()) < MANY_CLASSES:
        return False
    rows = [np.moveaxis(y, axis, -1).reshape(-1, classes) for y in results]
    scores = np.concatenate([y[:: 1 + len(y) // 64] for y in rows])
    return stands_out(scores, 1) and np.bincount(scores.argmax(1)).max() <= len(scores) / 2


def _parts(results: list[np.ndarray]) -> list[np.ndarray]:
    for axis in range(1, results[0].ndim if results else 0):
        if len({y.shape[axis] for y in results}) > 1:
            continue
        others = tuple(other for other in range(results[0].ndim) if other != axis)
        low = np.min([y.min(others, keepdims=True) for y in results], 0)
        high = np.max([y.max(others, keepdims=True) for y in results], 0)
        scores = (low >= 0) & (high <= 1) & (low < high)
        if scores.any() and not scores.all() and high[~scores].min() > _COORDINATES:
            return [scores.astype(np.float32), (~scores).astype(np.float32)]
    return [np.ones((), np.float32)]
