"""Measures an error against the values around it, so that large values never hide small ones.

A tensor is cut into groups in two ways: into bands, at each wide gap in its magnitudes (masked
logits), and each band into slices along each axis (scores beside boxes). The error of a group is
its largest difference over its own largest value, unless PyTorch's own error there is larger.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ._tolerance import FEW_VALUES, LUCK

_GAP = 4  # octaves that no value lies in
_APPROXIMATIONS = 2**-18  # a runtime's SiLU or GELU is right to this, however small it is
_HEADROOM = 8


class Yardstick:
    """`fine` measures every group. Small ones then need several looks at PyTorch's error.

    Otherwise only large slices without zeros count, which no ReLU has all but closed by chance.
    """

    def __init__(
        self, reference: np.ndarray, fine: bool, axes: Sequence[int] | None = None
    ) -> None:
        self._reference, self._fine = reference, fine
        every = range(reference.ndim) if axes is None else axes
        self._axes = sorted({axis % reference.ndim for axis in every if reference.ndim})
        sizes = np.nan_to_num(np.abs(reference), nan=0, posinf=0)
        self.peak = float(sizes.max(initial=0))
        self._bands = _bands(sizes, self.peak)
        self._counts = self._grouped(np.broadcast_to(np.int32(1), sizes.shape), count=True)
        self._sizes = self._grouped(sizes)
        self._noise = np.zeros_like(self._sizes)
        is_few = self._counts < FEW_VALUES
        if fine:
            self._ignored = is_few & (self._sizes == 0)
        else:
            self._ignored = is_few | (self._grouped(sizes == 0) > 0)
            self._sizes *= _HEADROOM
        self._ignored[self._whole_bands()] = False

    def add_noise(self, rough: np.ndarray) -> float:
        """Takes in one look at PyTorch's own error, and returns its largest difference."""
        if rough.shape != self._reference.shape:
            return math.inf
        noise = self.differences(rough)
        self._noise = np.maximum(self._noise, np.where(np.isfinite(noise), noise, 0))
        return float(noise.max(initial=0))

    def level_noise(self) -> None:
        """One look at a slice may be lucky throughout, so none is held to less than the median."""
        self._noise = np.maximum(self._noise, np.median(self._noise))

    def differences(self, actual: np.ndarray) -> np.ndarray:
        """The largest in each group. Infinite for a NaN, or an infinity that is not shared."""
        with np.errstate(invalid="ignore"):
            difference = np.asarray(np.abs(actual.astype(self._reference.dtype) - self._reference))
        difference[actual == self._reference] = 0
        return np.nan_to_num(self._grouped(difference), nan=np.inf, posinf=np.inf)

    def error(
        self,
        differences: np.ndarray,
        peak: float,
        tolerance: float,
        margin: float,
        clips: bool = False,
    ) -> float:
        """That of the worst group if it fails, and else the largest difference over `peak`.

        Against all zeros, errors are absolute. Where the artifact `clips`, its own noise may
        explain a difference of any size.
        """
        peak, tolerance = peak or 1.0, max(tolerance, 1e-30)
        noise = self._noise_of_like_groups() if clips else self._noise
        excused = margin * np.where(self._counts < FEW_VALUES, LUCK, 1) * noise
        excused = np.maximum(excused, _APPROXIMATIONS * min(peak, 1))
        scales = np.maximum(self._sizes, excused / tolerance)
        is_luck = self._fine and self._reference.size < FEW_VALUES  # the peak, that is
        scales = np.minimum(scales, np.maximum(peak, excused / tolerance * (clips or is_luck)))
        scales = np.where(self._ignored, np.maximum(peak, scales), scales)
        worst = float((differences / scales).max())
        return worst if worst > tolerance else min(worst, float(differences.max()) / peak)

    def _noise_of_like_groups(self) -> np.ndarray:
        """Rounded weights shift a whole slice at once, so one look at it is one draw."""
        order = np.argsort(self._sizes)
        ends = np.searchsorted(self._sizes[order], self._sizes * 2**_GAP, side="right")
        return np.maximum.accumulate(self._noise[order])[ends - 1]

    def _grouped(self, x: np.ndarray, count: bool = False) -> np.ndarray:
        return np.concatenate(list(self._reductions(x, count)), dtype=np.float64)

    def _reductions(self, x: np.ndarray, count: bool) -> Iterator[np.ndarray]:
        for band in self._bands:
            for axis in None, *self._axes:
                others = tuple(other for other in range(x.ndim) if other != axis)
                if count and band is True:
                    length = 1 if axis is None else x.shape[axis]
                    yield np.full(length, x.size // max(length, 1))
                else:
                    yield np.ravel((np.sum if count else np.max)(x, others, where=band, initial=0))

    def _whole_bands(self) -> slice:
        return slice(None, None, 1 + sum(self._reference.shape[axis] for axis in self._axes))


def _bands(sizes: np.ndarray, peak: float) -> list[np.ndarray | bool]:
    """All below 1 is one band: down there, gaps open by chance."""
    if peak < 2**_GAP:
        return [True]
    octaves = np.maximum(np.frexp(sizes)[1], 0)
    present = np.flatnonzero(np.bincount(octaves.ravel()))
    starts = present[1:][np.diff(present) > _GAP]
    if not len(starts):
        return [True]
    numbers = np.searchsorted(starts, octaves, side="right")
    return [numbers == number for number in range(len(starts) + 1)]
