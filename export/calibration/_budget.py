"""Returns the most harmful layers to floats until the accuracy holds, on unseen samples."""

import math
from functools import cache

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..load._samples import Samples
from ..report import Budget
from ._harm import Harm
from ._quantiser import Quantiser
from ._scores import Scores, by_sample, winners_in

MOST_CALIBRATION, LEAST_CALIBRATION = 256, 32


def split_for(samples: Samples, max_drop: float | None) -> tuple[Samples, Samples]:
    """The samples that calibrate, and those that judge."""
    if max_drop is None:
        return samples.split(MOST_CALIBRATION)
    # With no loss in n samples, the true loss is below 3 / n at 95% confidence.
    needed = math.ceil(300 / max_drop)
    if len(samples) < needed + LEAST_CALIBRATION:
        raise ExportError(
            f"The data is too little to tell a drop of {max_drop:g} points: that takes {needed:,} "
            f"samples, and {LEAST_CALIBRATION} more to calibrate on, but there are "
            f"{len(samples):,}. Give more data, or a larger --max-drop."
        )
    count = min(MOST_CALIBRATION, len(samples) - needed, max(len(samples) // 2, LEAST_CALIBRATION))
    return samples.split(count)


def search(
    quantiser: Quantiser, calibration: Samples, unseen: Samples, scores: Scores, max_drop: float
) -> tuple[list[ir.Node], Budget, list[str]]:
    """The layers that stay quantised, how the budget fares, and notes."""
    Harm(quantiser, calibration, scores.output).measure_each()
    ranked = sorted(quantiser.layers, key=lambda node: -quantiser.harm[node])
    labels, unclear = scores.labels, scores.unclear

    @cache
    def trial(returned: int) -> Budget:
        with step(f"Trying with {returned} layers in floats") as done:
            losses = []
            results = by_sample(quantiser.build(ranked[returned:]), unseen, scores.output)
            for index, (y, old) in enumerate(zip(results, scores.winners, strict=True)):
                if labels is None:
                    losses.append(np.mean(winners_in(y) != old))
                else:
                    losses.append(int(old == labels[index]) - int(winners_in(y) == labels[index]))
                done(len(losses) / len(unseen))
        drop, error = 100 * np.mean(losses), 100 * np.std(losses) / math.sqrt(len(losses))
        measure = "agreement" if labels is None else "top-1"
        return Budget(max_drop, measure, round(float(drop), 9), float(error), len(losses))

    failing, returned, most = -1, 0, len(ranked) - 1  # one layer at least must stay
    while not trial(returned).holds and returned < most:
        failing, returned = returned, min(2 * returned or 1, most)
    while trial(returned).holds and returned - failing > 1:
        middle = (failing + returned) // 2
        failing, returned = (failing, middle) if trial(middle).holds else (middle, returned)
    remark = f"The budget is in agreement with the model, as {unclear}."
    return (
        ranked[returned:],
        trial(returned),
        [remark] if unclear and unseen.labels is not None else [],
    )
