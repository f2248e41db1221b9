"""How far each activation of an fp32 graph reaches: on the data, and on what else may come."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..core._errors import ExportError
from ..graph._nodes import attribute, node_like, op_type
from ..graph._specs import input_specs
from ..graph._terms import axis_sizes
from ..load._inputs import Tensors, as_feeds, resized
from ..load._samples import Samples
from ..load._stress import extreme_inputs
from ..report import TensorSpec
from ..runtimes._onnxruntime import run_session, session_of

_DEVIATIONS = 8  # that real activations reach from their mean
_TINY = 2**-14  # below it, fp16 loses digits
_SHORT, _LONG = 512, 2**16  # an axis that is cheap to run longer, and what one may come to
_GROWS = 1.3  # for each doubling; a norm grows by the root of 2


@dataclass
class Statistics:
    """What the batch norms remember of the training data."""

    reach: dict[str, float] = field(default_factory=dict)  # of their inputs and outputs, by name
    gain: float = 1.0  # how many times as large as the example that data was


def read_statistics(model: ir.Model, samples: Samples) -> Statistics:
    """Before folding, which keeps the name of each value that it leaves as it was."""
    found, first = Statistics(), None
    for node in (node for node in model.graph if op_type(node) == "BatchNormalization"):
        tensors = [value and ir.convenience.get_const_tensor(value) for value in node.inputs[1:]]
        if (x := node.inputs[0]) is None or any(tensor is None for tensor in tensors):
            continue
        weight, bias, mean, variance = (np.abs(t.numpy(), dtype=np.float64) for t in tensors)  # type: ignore[union-attr]
        spread = np.sqrt(variance / (variance + attribute(node, "epsilon", 1e-5)))
        found.reach[x.name or ""] = float((mean + _DEVIATIONS * np.sqrt(variance)).max())
        found.reach[node.outputs[0].name or ""] = float(
            (bias + _DEVIATIONS * weight * spread).max()
        )
        first = first or (x, float((mean + np.sqrt(variance)).max()))
    if first and first[0].dtype == ir.DataType.FLOAT:
        example = next(samples.batches()).inputs
        peak = _Probe(model, [first[0].name or ""]).peaks(extreme_inputs(example), True)[0]
        found.gain = max(3 * first[1] / peak, 1) if peak > 0 else 1
    return found


def measure_peaks(
    model: ir.Model, samples: Samples, statistics: Statistics | None = None
) -> dict[str, float]:
    """The largest magnitude of each fp32 activation, by name."""
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    names = [value.name or "" for value in values if value.dtype == ir.DataType.FLOAT]
    if not names:
        return {}
    probe, statistics = _Probe(model, names), statistics or Statistics()
    seen = probe.peaks((batch.inputs for batch in samples.batches()), False)
    example = next(samples.split(2)[0].batches()).inputs
    extreme = probe.peaks(extreme_inputs(example, statistics.gain, samples.is_example), True)
    extreme = np.maximum(extreme, [statistics.reach.get(name, 0) for name in names])
    # What is tiny on the data needs its digits, however large it may get.
    peaks = np.where((seen > 0) & (seen < _TINY / 8), seen, np.maximum(seen, extreme))
    growth = _growth(probe, example, input_specs(model))
    peaks = np.where(growth > 1, np.maximum(seen, extreme) * growth, peaks)
    return dict(zip(names, peaks.tolist(), strict=True))


def _growth(probe: "_Probe", example: Tensors, specs: list[TensorSpec]) -> np.ndarray:
    """How many times as far each value reaches on long dynamic axes, as a sum along one does."""
    flat = next(islice(extreme_inputs(example), 1, None), example)  # on which sums add up
    total = np.ones(1)
    for label, size in axis_sizes(specs, flat).items():
        least = size if size <= _SHORT else size // 4
        peaks = [probe.peaks([resized(flat, specs, label, n * least)], True) for n in (1, 2, 4)]
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.nan_to_num(np.minimum(peaks[1] / peaks[0], peaks[2] / peaks[1]), posinf=1)
        doublings = max(math.log2(_LONG / size), 4)
        total = total * np.where(rate > _GROWS, np.minimum(rate, 4), 1) ** doublings
    return total


class _Probe:
    def __init__(self, model: ir.Model, names: list[str]) -> None:
        probe = model.clone()
        graph, values = probe.graph, ir.convenience.create_value_mapping(probe.graph)
        graph.outputs.clear()
        for value in (values[name] for name in names):
            magnitude = node_like(value, "Abs", [value])
            peak = node_like(value, "ReduceMax", magnitude.outputs, {"keepdims": 0})
            peak.outputs[0].shape = ir.Shape([])
            graph.extend([magnitude, peak])
            graph.outputs.append(peak.outputs[0])
        passes.RemoveUnusedNodesPass()(probe)
        self._session, self._count = session_of(probe, optimised=False), len(names)

    def peaks(self, batches: Iterable[Tensors], made_up: bool) -> np.ndarray:
        """A made-up input may lie outside what the model takes, and then tells nothing."""
        peaks = np.zeros(self._count)
        for inputs in batches:
            with suppress(*[ExportError] * made_up):
                found = np.array(list(run_session(self._session, as_feeds(inputs)).values()))
                peaks = np.maximum(peaks, np.nan_to_num(found, posinf=0) if made_up else found)
        return peaks
