"""Tells whether a check could have failed: on other weights, and on an output a tenth larger."""

import math
from dataclasses import dataclass, field

import numpy as np

from ._tolerance import margin_for
from ._yardstick import Yardstick

MOST_GAIN = 0.045  # a result within this is beyond it once it is a tenth larger
_NEGLIGIBLE = 1e-4  # of 1, or of a peak below that


@dataclass
class Gain:
    """By what factor an output is too large as a whole: its least-squares slope, less one.

    Rounding averages out in it, so it sees a tenth where the largest difference cannot.
    """

    _signal: float = 0.0
    _excess: float = 0.0
    _scatter: float = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Returns the gain of this batch alone."""
        products, signal = _along(actual, expected)
        self._signal += signal
        self._excess += float(products.sum())
        self._scatter += float(np.square(products).sum())
        return float(products.sum()) / (signal or 1)

    def excuse(self, rough: np.ndarray, expected: np.ndarray) -> None:
        """Takes out what rounding alone does to a batch that was added, as clipping shrinks it."""
        if rough.shape == expected.shape:
            self._excess -= float(_along(rough, expected)[0].sum())

    @property
    def value(self) -> float:
        return self._excess / (self._signal or 1)

    @property
    def _standard_error(self) -> float:
        return math.sqrt(self._scatter) / (self._signal or 1)

    @property
    def is_wrong(self) -> bool:
        return abs(self.value) > MOST_GAIN + 3 * self._standard_error

    @property
    def is_right(self) -> bool:
        return abs(self.value) <= min(MOST_GAIN, 0.1 - 2 * self._standard_error)


def _along(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, float]:
    finite = np.isfinite(expected) & np.isfinite(actual)
    a, b = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    return (a - b) * b, float(b @ b)


@dataclass
class Variety:
    """Whether an output says more than one class or one saturated score, whatever the input."""

    is_varied: bool = False
    _rows: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)  # one of each shape

    def add(self, expected: np.ndarray, samples: int, tolerance: float) -> None:
        if self.is_varied or not expected.size:
            return
        is_float = expected.dtype.kind == "f"
        x = _coarse(expected) if is_float else expected
        rows = x if x.shape[:1] == (samples,) else x[None]
        first = self._rows.setdefault(rows.shape[1:], rows[0])
        counts = np.unique(np.concatenate([rows, first[None]]), return_counts=True)[1]
        if is_float:
            self.is_varied = len(counts) > 2 or bool((rows != first).any())
        else:
            self.is_varied = bool(1 - counts.max() / counts.sum() > 2 * tolerance)


def _coarse(x: np.ndarray) -> np.ndarray:
    """To 10 bits, and without what is next to zero."""
    x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    fractions, exponents = np.frexp(x * (np.abs(x) > _NEGLIGIBLE * min(np.abs(x).max(), 1)))
    return np.asarray(np.ldexp(np.round(fractions * 1024), exponents))


def would_fail(
    other: np.ndarray, expected: np.ndarray, rough: np.ndarray, tolerance: float, precision: str
) -> bool:
    """Whether `other`, in the artifact's place, would be caught. It errs towards no."""
    if other.shape != expected.shape:
        return True
    if expected.dtype.kind != "f":
        return bool(expected.size) and float(np.mean(other != expected)) > tolerance
    yardstick, gain = Yardstick(expected.astype(np.float64), fine=False), Gain()
    yardstick.add_noise(rough)
    gain.add(other, expected)
    differences, clips = yardstick.differences(other), precision in ("int8", "fp8")
    error = yardstick.error(differences, yardstick.peak, tolerance, margin_for(precision), clips)
    return error > tolerance or gain.is_wrong


def other_weight(weight: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As another training might have left it."""
    spread = float(np.sqrt(np.square(weight, dtype=np.float64).mean())) or 0.1
    moved = weight + spread * random.standard_normal(weight.shape, np.float32)
    return np.asarray(moved * 0.5**0.5, weight.dtype)
