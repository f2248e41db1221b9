"""Measures how far rounding moves the model's output, and spares the layers that move it most."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ..core._progress import step
from ..graph._flow import after_selection
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..runtimes._onnxruntime import run_session, session_of
from ._quantiser import Quantiser

_WORK = 2e11  # multiply-adds, over all layers' trials
_SAMPLES = 8, 64
_LEADING = 8
# Of the output. On a CPU, one float conv among integer ones costs ResNet-50 a fifth more time, in
# changes of layout, so it takes more harm to be worth that.
_HARMLESS = {"tensorrt": 0.05, "onnxruntime": 0.1}
_MOST_IN_FLOATS = 0.1  # of the multiply-adds


def steady_outputs(model: ir.Model) -> list[ir.Value]:
    """Those in floats whose rows keep their places under rounding."""
    picked = after_selection(model)
    return [v for v in model.graph.outputs if v.dtype == ir.DataType.FLOAT and v.name not in picked]


class Harm:
    """Noise over signal in one output, on a few of the samples."""

    def __init__(self, quantiser: Quantiser, samples: Samples, output: str) -> None:
        self._quantiser, self._output = quantiser, output
        affordable = _WORK / (len(quantiser.layers) * sum(quantiser.costs.values()) or 1)
        self._samples = samples.split(int(np.clip(affordable, *_SAMPLES)))[0]
        results = self._results(quantiser.model)
        expected = np.concatenate([y.ravel() for y in results], dtype=np.float64)
        self._finite = np.isfinite(expected)
        self._expected = expected[self._finite]
        self._weights = np.concatenate([_weights(y).ravel() for y in results])[self._finite]
        mean = self._weights @ self._expected / (self._weights.sum() or 1)  # it tells nothing
        self._signal = self._weights @ np.square(self._expected - mean)

    def of(self, layers: Collection[ir.Node]) -> float:
        results = self._results(self._quantiser.build(layers))
        actual = np.concatenate([y.ravel() for y in results])[self._finite]
        noise = self._weights @ np.square(actual - self._expected) / (self._signal or 1)
        return math.sqrt(np.nan_to_num(noise, nan=1, posinf=1))

    def measure_each(self) -> None:
        """Replaces the quantiser's estimates by the harm of each layer when it alone is rounded."""
        layers = self._quantiser.layers
        with step("Measuring each layer's harm") as done:
            for index, node in enumerate(layers):
                self._quantiser.harm[node] = self.of([node])
                done((index + 1) / len(layers))
        self._quantiser.harm_is_measured = True

    def _results(self, model: ir.Model) -> list[np.ndarray]:
        session = session_of(model, optimised=True)
        feeds = (as_feeds(batch.inputs) for batch in self._samples.batches())
        return [run_session(session, feed)[self._output] for feed in feeds]


def _weights(y: np.ndarray) -> np.ndarray:
    """The leading scores decide, so they count as much as all together."""
    axis = -1 if y.ndim == 3 else 1
    if y.ndim < 2 or y.shape[axis] <= _LEADING:
        return np.ones(y.shape)
    least = np.partition(y, -_LEADING, axis).take([-_LEADING], axis)
    return 1 + (y >= least) * (y.shape[axis] / _LEADING)


def worth_quantising(quantiser: Quantiser, samples: Samples) -> list[ir.Node]:
    """All layers if that does little harm. Else those that do most for their size are left out."""
    layers, costs = list(quantiser.layers), quantiser.costs
    spare = sum(costs[node] for node in layers) - (1 - _MOST_IN_FLOATS) * sum(costs.values())
    outputs = steady_outputs(quantiser.model)
    if not outputs or min(costs[node] for node in layers) >= spare:
        return layers
    harm = Harm(quantiser, samples, outputs[0].name or "")
    harmless = _HARMLESS[quantiser.scheme.target]
    with step("Measuring the harm of all layers together"):
        if harm.of(layers) <= harmless:
            return layers
    harm.measure_each()
    powers = {node: quantiser.harm[node] ** 2 for node in layers}  # these add up
    least = sum(powers.values()) / len(layers) / 4  # below it, a change of type is not worth it
    for node in sorted(layers, key=lambda node: -powers[node] / (costs[node] or 1)):
        if sum(powers[other] for other in layers) <= harmless**2:
            break
        if costs[node] < spare and powers[node] > least:
            layers.remove(node)
            spare -= costs[node]
    return layers
