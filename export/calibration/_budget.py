"""Returns the most harmful layers to floats until the accuracy holds, on unseen samples."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..load._inputs import as_feeds
from ..load._samples import Batch, Samples
from ..parity._task import unclear_labels
from ..report import Budget
from ..runtimes._onnxruntime import run_session, session_of
from ._harm import Harm, steady_outputs
from ._quantiser import Quantiser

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
    quantiser: Quantiser, calibration: Samples, unseen: Samples, max_drop: float
) -> tuple[list[ir.Node], Budget, list[str]]:
    """The layers that stay quantised, how the budget fares, and notes."""
    output = _scores_of(quantiser.model)
    Harm(quantiser, calibration, output).measure_each()
    ranked = sorted(quantiser.layers, key=lambda node: -quantiser.harm[node])
    with step("Running the model on the unseen samples"):
        before = [(_winners(y), y.shape) for y in _outputs(quantiser.model, unseen, output)]
    unclear = "its output is not shaped (samples, classes)"
    if all(len(shape) == 1 for _, shape in before):
        unclear = unclear_labels(unseen, before[0][1][0])
    labels = None if unclear or unseen.labels is None else unseen.labels[unseen.order]

    @cache
    def trial(returned: int) -> Budget:
        with step(f"Trying with {returned} layers in floats") as done:
            losses = []
            results = _outputs(quantiser.build(ranked[returned:]), unseen, output)
            for index, (y, (old, _)) in enumerate(zip(results, before, strict=True)):
                if labels is None:
                    losses.append(np.mean(_winners(y) != old))
                else:
                    losses.append(int(old == labels[index]) - int(_winners(y) == labels[index]))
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


def _scores_of(model: ir.Model) -> str:
    for value in steady_outputs(model):
        is_scores = value.shape is None or (
            len(value.shape) > 1 and 1 not in (value.shape[-1 if len(value.shape) == 3 else 1],)
        )
        if is_scores:
            return value.name or ""
    raise ExportError(
        "--max-drop needs an output with a score for each of several classes, and the model has "
        "none. Leave it out, and judge the result by the task's own figure."
    )


def _outputs(model: ir.Model, samples: Samples, output: str) -> Iterator[np.ndarray]:
    """Sample by sample."""
    session = session_of(model, optimised=True)
    for batch in samples.batches():
        yield from _by_sample(run_session(session, as_feeds(batch.inputs))[output], batch, samples)


def _by_sample(y: np.ndarray, batch: Batch, samples: Samples) -> np.ndarray:
    if not samples.batched or len(y) != len(batch.inputs[samples.batched[0]]):
        raise ExportError("--max-drop needs an output whose first axis is the batch.")
    return y[: batch.samples].astype(np.float32)


def _winners(scores: np.ndarray) -> np.ndarray:
    """Of one sample. Classes come last for a sequence, and else first. A map is thinned out."""
    found = np.ravel(scores.argmax(-1 if scores.ndim == 2 else 0))
    return found[:: 1 + len(found) // 1024].astype(np.int32).squeeze()
