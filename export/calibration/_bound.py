"""The most that a mean loss may be on fresh samples, from the losses of a few.

This is Gaffke's bound: the mean under random weights, with one more sample that is worse than all
that were seen. It follows the skew of the losses, and for losses of 0 or 1 it is Clopper-Pearson's.
"""

import math

import numpy as np

CONFIDENCE = 0.95
_DRAWS = 2000
_BEYOND, _FEW = 2, 16  # times the largest loss seen, and more among fewer samples than that


def upper_bound(losses: np.ndarray, worst: float | None = None, least: float = 0.0) -> float:
    """`worst` is the most that a sample can lose. If that is unknown, it is `least` or more."""
    if worst is None:
        worst = max(least, _BEYOND * max(1, _FEW / len(losses)) * float(np.abs(losses).max()))
    values, counts = np.unique(losses, return_counts=True)
    weights = np.random.default_rng(0).standard_gamma(counts, (_DRAWS, len(counts)))
    means = weights @ values / weights.sum(1)
    share = 1 - ((np.arange(_DRAWS) + 0.5) / _DRAWS) ** (1 / len(losses))  # of the one more
    return float(np.quantile(means + share * (worst - means), CONFIDENCE))


def needed_for(points: float) -> int:
    """With no loss in n trials, the true one is below 3 / n at that confidence."""
    return math.ceil(300 / points)
