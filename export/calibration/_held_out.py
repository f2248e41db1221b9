"""Refuses ranges that suit only the few samples they came from. Parity sees just those."""

import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..load._samples import Samples
from ..passes.quantise._grid import Scheme
from ._budget import LEAST_CALIBRATION
from ._harm import Harm, steady_outputs
from ._quantiser import Quantiser

_CLIPPED = 0.1  # of the output
_WORSE = 3  # times the harm on the calibration samples


def check_enough_samples(model: ir.Model, samples: Samples, scheme: Scheme) -> None:
    """Calibrates a copy of the folded fp32 graph without a quarter of them, and runs those."""
    if len(samples) >= LEAST_CALIBRATION:
        return
    fix = f"Give --data with {LEAST_CALIBRATION} or more."
    if len(samples) == 1:
        raise ExportError(f"Ranges from one sample would clip the next. {fix}")
    unseen, seen = samples.split(max(len(samples) // 4, 1))
    for output in steady_outputs(model)[:1]:
        with step("Trying the ranges on samples that they did not come from"):
            quantiser = Quantiser(model.clone(), seen, scheme, "fp32", False)
            before, after = (
                Harm(quantiser, part, output.name or "").of(quantiser.layers)
                for part in (seen, unseen)
            )
        if after > max(_CLIPPED, _WORSE * before):
            raise ExportError(
                f"{len(samples)} samples are too few to calibrate on: ranges from {len(seen)} of "
                f"them move {output.name} by {after:.0%} on the others. {fix}"
            )
