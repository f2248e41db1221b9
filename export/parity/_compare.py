"""How far a result lies from its reference, and how far it may."""

import math
from collections.abc import Sequence

import numpy as np

from ..core._errors import ExportError
from ..report import Comparison
from ..runtimes._backend import largest_difference

# (multiple of PyTorch's own error, least tolerance). Two fp32 runtimes differ in the order of
# their sums and in their approximations. At 16 bits, the same roundings dominate in both.
_ALLOWANCE = {"fp32": (10, 1e-5), "tf32": (6, 2**-8), "fp16": (6, 2**-8), "bf16": (5, 2**-5)}
_FEW_VALUES = 32  # PyTorch's error on fewer values may be small by luck
MAX_TOLERANCE = 0.5  # beyond this, nothing would fail


def tolerance_for(own_error: float, precision: str, values: int) -> float:
    margin, least = _ALLOWANCE[precision]
    if values < _FEW_VALUES:
        margin *= 3
    return min(max(margin * own_error, least), MAX_TOLERANCE)


def magnitude(reference: np.ndarray) -> float:
    """The largest finite magnitude. Against all zeros, errors are absolute."""
    return float(np.max(np.abs(reference), where=np.isfinite(reference), initial=0)) or 1.0


def error_of(actual: np.ndarray, reference: np.ndarray) -> float:
    if reference.dtype.kind in "iub" and actual.shape == reference.shape and reference.size:
        return float(np.mean(actual != reference))
    return largest_difference(actual, reference) / magnitude(reference)


def compare_output(
    name: str,
    actual: Sequence[np.ndarray | None],
    reference: Sequence[np.ndarray],
    tolerance: float,
) -> Comparison:
    """One output over all batches."""
    results = []
    for result, expected in zip(actual, reference, strict=True):
        if problem := _problem(result, expected):
            return Comparison(name, None, tolerance, problem)
        results.append(np.asarray(result))
    error = error_of(joined(results), joined(reference))
    return Comparison(name, error, tolerance, top1_agreement=_top1_agreement(results, reference))


def joined(batches: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([batch.ravel() for batch in batches])


def _problem(actual: np.ndarray | None, reference: np.ndarray) -> str:
    if actual is None:
        return "missing"
    if actual.shape != reference.shape:
        return f"shape {list(actual.shape)}, expected {list(reference.shape)}"
    if (actual.dtype.kind in "iub") != (reference.dtype.kind in "iub"):
        return f"type {actual.dtype}, expected {reference.dtype}"
    if np.isnan(reference).any():
        return "the reference itself holds NaN"
    if math.isinf(largest_difference(actual, reference)):
        return "holds NaN" if np.isnan(actual).any() else "infinite values differ"
    return ""


def _top1_agreement(actual: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float | None:
    """For outputs shaped like class scores: (samples, classes)."""
    if any(r.ndim != 2 or r.shape[1] < 2 or not r.size or r.dtype.kind != "f" for r in reference):
        return None
    pairs = zip(actual, reference, strict=True)
    return float(joined([a.argmax(1) == r.argmax(1) for a, r in pairs]).mean())


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ExportError(f"The tolerance must be a finite number from 0 up, not {tolerance}.")
