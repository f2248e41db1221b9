"""Chooses how far to even out the channels of each activation.

Dividing a channel by its range helps the activation's rounding, and harms that of the weights which
take the factor up. So the ranges are raised to the power that gives the least noise after both.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ..graph._nodes import op_type
from ..passes.quantise._equalise import (
    Stretch,
    divide,
    divide_before_activation,
    feeds_smooth_activation,
    stretches,
)
from ..passes.quantise._grid import PAIR_LIMIT, Scheme
from ..passes.quantise._layers import Layer
from ._observe import Seen
from ._ranges import span_that_matters
from ._sums import summands

_POWERS = (0, 0.25, 0.5, 0.75, 1)
_WIDEST = 256  # a channel that the data left silent may yet speak
_WORTH_IT, _WORTH_A_NODE = 0.9, 0.5  # of the noise's power


def equalise(
    model: ir.Model,
    layers: Collection[ir.Node],
    rounded: Collection[ir.Value],
    seen: dict[ir.Value, Seen],
    scheme: Scheme,
) -> dict[str, np.ndarray]:
    """Changes the model and `seen`. Returns what each changed value was multiplied by, by name."""
    scales = {}
    for stretch in list(stretches(model)):
        factors = _best_factors(stretch, layers, rounded, seen, scheme)
        if factors is None:
            continue
        for value, divided in divide(stretch, factors).items():
            if value in seen and seen[value].rows.shape[1] == len(factors):
                seen[divided] = seen[value].divided(factors)
            scales[divided.name or ""] = 1 / factors
    for node in layers if scheme.for_cpu else ():
        value = node.outputs[0]
        if node.op_type == "Conv" and value in seen and feeds_smooth_activation(value):
            relevant = seen[value].clipped(*span_that_matters(value))
            factors = (relevant.likely_reach / (relevant.likely_reach.max() or 1)).clip(1 / _WIDEST)
            if 1 / np.mean(factors**-2.0) < _WORTH_A_NODE**2:
                divide_before_activation(Layer(node), factors)
                seen[value], scales[value.name or ""] = relevant.divided(factors), 1 / factors
    return scales


def _best_factors(
    stretch: Stretch,
    layers: Collection[ir.Node],
    rounded: Collection[ir.Value],
    seen: Mapping[ir.Value, Seen],
    scheme: Scheme,
) -> np.ndarray | None:
    readers = [layer for layer in stretch.readers if layer.node in layers]
    if not readers:
        return None
    # A layer's input holds the noise of its own rounding, and that of its summands'.
    # So it does that of a leaky ReLU's input, which reaches far below what comes out.
    leaking = [v for v in stretch.values if any(op_type(n) == "LeakyRelu" for n, _ in v.uses())]
    earlier = ([*summands(layer.input), *leaking] for layer in readers)
    sources = [
        [seen[layer.input], *(seen[v] for v in values if v in rounded and v in seen)]
        for layer, values in zip(readers, earlier, strict=True)
    ]
    candidates = np.stack([shares**power for shares in _shares(sources) for power in _POWERS])
    pairs = zip(readers, sources, strict=True)
    noise = np.sum([_noise(layer, parts, candidates, scheme) for layer, parts in pairs], 0)
    enough = _WORTH_A_NODE if stretch.after_smooth else _WORTH_IT
    return candidates[noise.argmin()] if noise.min() < enough * noise[0] else None


def _shares(sources: list[list[Seen]]) -> Iterator[np.ndarray]:
    """How far each channel reaches: in the layers' inputs, and then in their summands too."""
    for depth in sorted({1, max(map(len, sources))}):
        relative = [
            part.likely_reach / (parts[0].likely_reach.max() or 1)
            for parts in sources
            for part in parts[:depth]
        ]
        shares = np.max(relative, axis=0)
        yield (shares / (shares.max() or 1)).clip(1 / _WIDEST)


def _noise(layer: Layer, parts: list[Seen], candidates: np.ndarray, scheme: Scheme) -> np.ndarray:
    """For each set of factors, the noise in the layer's output over its signal."""
    matrix, by_group, seen = layer.matrix(), (layer.groups, -1), parts[0]
    energy, largest = np.square(matrix).sum(3), np.abs(matrix).max(3)
    variance = seen.rows.var(0).reshape(by_group)
    active = (seen.rows != 0).mean(0).reshape(by_group)
    signal = np.einsum("goi,gi->go", energy, variance)
    signal = signal + 0.01 * signal.mean() + 1e-30  # a silent output counts for little
    limit = PAIR_LIMIT / 2 if scheme.limits_pairs(layer.is_depthwise) else scheme.weight_limit
    found, own_steps = [], np.stack([_own_steps(part, scheme) for part in parts])
    for factors in candidates:
        step, factors = np.linalg.norm((own_steps / factors).max(1)), factors.reshape(by_group)
        of_input = step**2 * np.einsum("goi,gi->go", energy, active * factors**2)
        steps = (largest * factors[:, None]).max(2) / limit
        of_weight = steps**2 * matrix.shape[3] * (variance / factors**2).sum(1, keepdims=True)
        found.append(float(((of_input + of_weight) / signal).mean()))
    return np.array(found)


def _own_steps(seen: Seen, scheme: Scheme) -> np.ndarray:
    """The step that each channel would have alone."""
    levels = 255 if scheme.for_cpu and seen.low.min() >= 0 else 127
    return (seen.reach + seen.likely_reach) / 2 / levels
