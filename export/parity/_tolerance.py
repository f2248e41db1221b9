"""How far a result may lie from its reference."""

import math

from ..core._errors import ExportError

# (multiple of PyTorch's own error, least tolerance). Two fp32 runtimes differ in the order of
# their sums and in their approximations. At 16 bits and below, the same roundings dominate in both.
_ALLOWANCE = {
    "fp32": (10, 1e-5),
    "tf32": (6, 2**-8),
    "fp16": (6, 2**-8),
    "bf16": (5, 2**-5),
    "int8": (4, 2**-5),
    "fp8": (4, 2**-4),
}
FEW_VALUES = 32  # PyTorch's error on fewer values may be small by luck
LUCK = 3
MAX_TOLERANCE = 0.5  # beyond this, nothing would fail


def margin_for(precision: str) -> float:
    return _ALLOWANCE[precision][0]


def tolerance_for(own_error: float, precision: str, values: int) -> float:
    margin, least = _ALLOWANCE[precision]
    if values < FEW_VALUES:
        margin *= LUCK
    return min(max(margin * own_error, least), MAX_TOLERANCE)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ExportError(f"The tolerance must be a finite number from 0 up, not {tolerance}.")
