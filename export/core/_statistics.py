"""What makes batch-norm statistics unusable."""

from collections.abc import Mapping

import numpy as np

from ._errors import ExportError


def check_statistics(layer: str, arrays: Mapping[str, np.ndarray]) -> None:
    """`arrays` are keyed by their role, such as "running variance"."""
    for role, array in arrays.items():
        values = array.ravel()
        bad = ~np.isfinite(values)
        if role == "running variance":
            bad |= values < 0
        if bad.any():
            channel = int(bad.argmax())
            raise ExportError(
                f"{layer} has a {role} of {values[channel]:g} in channel {channel}. Use an earlier "
                "checkpoint, or estimate the statistics again with trainops.recompute_statistics."
            )
