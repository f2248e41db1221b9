"""The values that a quantised tensor can take."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn
FP8_MAX = 448.0
PAIR_LIMIT = 128  # on the sum of any two codes of one output channel: 255 * 128 < 2^15


@dataclass(frozen=True)
class Scheme:
    precision: str  # "int8" or "fp8"
    target: str  # "tensorrt" or "onnxruntime"

    @property
    def for_cpu(self) -> bool:
        return self.target == "onnxruntime"

    @property
    def activation_type(self) -> Any:
        return FP8 if self.precision == "fp8" else np.uint8 if self.for_cpu else np.int8

    @property
    def weight_limit(self) -> float:
        return FP8_MAX if self.precision == "fp8" else 127

    def limits_pairs(self, is_depthwise: bool) -> bool:
        """Without VNNI, an x86 CPU adds two products in 16 bits, which PAIR_LIMIT keeps exact."""
        return self.for_cpu and not is_depthwise


@dataclass(frozen=True)
class Grid:
    """Of an activation: value = (code - zero) * step."""

    step: float
    zero: int
    dtype: Any

    @classmethod
    def over(cls, low: float, high: float, dtype: Any) -> "Grid":
        """Zero is always on it. Only unsigned codes are asymmetric."""
        low, high = min(low, 0), max(high, 0)
        high = high if low or high else 1  # it was silent, and a bias is stored in its steps
        if dtype != np.uint8:
            return cls(max(-low, high) / (FP8_MAX if dtype == FP8 else 127), 0, dtype)
        step = (high - low) / 255
        return cls(step, round(-low / step), dtype)

    def within(self, low: float, high: float) -> "Grid":
        """Unsigned, and inside these ends: only then does ONNX Runtime drop a Clip before it."""
        sides = (-low, self.zero), (high, 255 - self.zero)
        most = min(end / count for end, count in sides if count) * (1 - 1e-5)
        return Grid(min(self.step, most), self.zero, self.dtype)

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return (
            codes(x / self.step + self.zero, self.dtype).astype(x.dtype) - self.zero
        ) * self.step


def codes(x: np.ndarray, dtype: Any) -> np.ndarray:
    if dtype == FP8:
        return np.clip(x, -FP8_MAX, FP8_MAX).astype(FP8)
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def storable(steps: Any, dtype: Any) -> np.ndarray:
    """Steps in the type of the graph. They round up, so that no range shrinks and none is 0."""
    exact = np.maximum(steps, 1e-20)
    stored = np.asarray(exact).astype(dtype)
    return np.where(
        stored < exact * (1 - 1e-6), np.nextafter(stored, np.array(np.inf, dtype)), stored
    )
