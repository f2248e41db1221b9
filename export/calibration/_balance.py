"""Chooses how far to even out the channels of each activation.

Dividing a channel by its range helps the activation's rounding, and harms that of the weights which
take the factor up. So the ranges are raised to the power that gives the least noise after both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from ..graph._nodes import op_type, readers, required_input
from ..passes.quantise._equalise import Stretch, divide, stretches
from ..passes.quantise._gates import gated_input
from ..passes.quantise._grid import PAIR_LIMIT, Scheme
from ..passes.quantise._layers import Layer, has_plain_weights
from ..passes.quantise._placement import Placement
from ..passes.quantise._rescale import (
    norm_before,
    rescale_in_norm,
    rescale_input,
    rescale_output,
    takes_a_shift,
)
from ._observe import Seen
from ._ranges import GATE_REACH
from ._sums import summands

_POWERS = (0.25, 0.5, 0.75, 1)
_GIVE_CODES = ("Conv", "Relu", "Clip", "MaxPool", "AveragePool", "Concat")
_BELOW = 4
_WIDEST = 256  # a channel that the data left silent may yet speak
_WORTH_IT, _WORTH_A_NODE = 0.9, 0.5  # of the noise's power


class Balance:
    """Changes the model and `seen`. `placement` is that of all the layers, from before."""

    def __init__(
        self,
        model: ir.Model,
        layers: Collection[ir.Node],
        placement: Placement,
        seen: dict[ir.Value, Seen],
        scheme: Scheme,
    ) -> None:
        self._placement, self._seen, self._scheme = placement, seen, scheme
        self._layers = dict.fromkeys(filter(has_plain_weights, layers))
        self.scales: dict[str, np.ndarray] = {}  # of the values that kept their names
        self.count = 0
        closed: set[ir.Value] = set()
        for stretch in list(stretches(model, scheme.for_cpu)):
            closed.update(self._even_stretch(stretch))
        sharing = defaultdict(list)
        for layer in (Layer(node) for node in self._layers if node.op_type != "ConvTranspose"):
            sharing[layer.input].append(layer)
        for value, group in sharing.items():
            is_alike = len({layer.input_axis for layer in group}) == 1
            if is_alike and value not in closed and value not in placement.integer:
                self._even_input(group)
        for node in self._layers:
            if node.outputs[0] in placement.integer and node.outputs[0] not in closed:
                self._even_output(Layer(node))

    def _even_stretch(self, stretch: Stretch) -> list[ir.Value]:
        """Returns its values, as they are afterwards."""
        seen, rounded = self._seen, self._placement.uses
        layers = [layer for layer in stretch.readers if layer.node in self._layers]
        # A layer's input holds the noise of its own rounding, and that of its summands'. So it does
        # that of what goes into a leaky ReLU or a gated product, which reaches further.
        shrunk = [
            value
            for value in stretch.values
            if any(op_type(n) == "LeakyRelu" or gated_input(n) == i for n, i in value.uses())
        ]
        earlier = ([*summands(layer.input), *shrunk] for layer in layers)
        sources = [
            [seen[layer.input], *(seen[v] for v in values if v in rounded and v in seen)]
            for layer, values in zip(layers, earlier, strict=True)
        ]
        adds_nodes = stretch.after_smooth or any(n.op_type == "Sigmoid" for n in stretch.gates)
        factors = self._best_factors(layers, sources, bool(adds_nodes)) if layers else None
        if factors is None:
            return stretch.values
        before = [seen.get(required_input(gate)) for gate in stretch.gates]
        divided = divide(stretch, factors)
        for gate, own in zip(stretch.gates, before, strict=True):
            if own:
                seen[required_input(gate)] = own.clipped(-GATE_REACH, GATE_REACH)
        for old, new in divided.items():
            if old in seen and seen[old].rows.shape[1] == len(factors):
                seen[new] = seen[old].divided(factors)
            self.scales[new.name or ""] = 1 / factors
        self.count += len(divided)
        return list(divided.values())

    def _even_input(self, layers: list[Layer]) -> None:
        value, norm = layers[0].input, norm_before(layers)
        own = self._seen[value]
        shift = own.mean * bool(norm and all(map(takes_a_shift, layers)))
        own = own.shifted(shift) if shift.any() else own
        factors = self._best_factors(layers, [[own]] * len(layers), adds_nodes=not norm)
        if norm:
            factors = np.ones(len(shift)) if factors is None else factors
            rescale_in_norm(norm, layers, factors, shift)
        elif factors is not None and self._has_room_for_a_node(value, layers):
            value = rescale_input(layers, factors)
        else:
            return
        self._seen[value] = own.divided(factors)
        self.count += 1

    def _has_room_for_a_node(self, value: ir.Value, layers: list[Layer]) -> bool:
        """TensorRT passes codes on from these, and a picture's channels are even enough."""
        if value.is_graph_input():
            return layers[0].node.op_type != "Conv"
        return self._scheme.for_cpu or op_type(value.producer()) not in _GIVE_CODES

    def _even_output(self, layer: Layer) -> None:
        value = layer.node.outputs[0]
        integer = {*self._layers, *self._placement.followers}
        if value not in self._seen or any(node in integer for node, _ in readers(value)):
            return
        reach = self._seen[value].likely_reach
        factors = (reach / (reach.max() or 1)).clip(1 / _WIDEST)
        is_whole = len(factors) == len(layer.weight)
        if is_whole and 1 / np.mean(factors**-2.0) < _WORTH_A_NODE**2:
            rescale_output(layer, factors)
            self._seen[value] = self._seen[value].divided(factors)
            self.scales[value.name or ""] = 1 / factors
            self.count += 1

    def _best_factors(
        self, layers: list[Layer], sources: list[list[Seen]], adds_nodes: bool
    ) -> np.ndarray | None:
        candidates = np.stack([shares**power for shares in _shares(sources, self._scheme) for power in _POWERS])
        candidates = np.concatenate([np.ones_like(candidates[:1]), candidates])
        pairs = zip(layers, sources, strict=True)
        noise = np.sum([_noise(x, parts, candidates, self._scheme) for x, parts in pairs], 0)
        enough = _WORTH_A_NODE if adds_nodes else _WORTH_IT
        return candidates[noise.argmin()] if noise.min() < enough * noise[0] else None


def _shares(sources: list[list[Seen]], scheme: Scheme) -> Iterator[np.ndarray]:
    """How far each channel reaches: in the layers' inputs, and then in their summands too.

    Unsigned codes share a zero point, so a few negative channels can take half of all channels'
    codes. It may be better to leave those less.
    """
    is_signed = any(part.low.min() < 0 for parts in sources for part in parts)
    for below in (1, _BELOW) if scheme.for_cpu and is_signed else (1,):
        for depth in sorted({1, max(map(len, sources))}):
            relative = [
                (_extents(part, 1) * [[below], [1]]).max(0) / (parts[0].likely_reach.max() or 1)
                for parts in sources
                for part in parts[:depth]
            ]
            shares = np.max(relative, axis=0)
            yield (shares / (shares.max() or 1)).clip(1 / _WIDEST)


def _extents(seen: Seen, caution: float) -> np.ndarray:
    """How far each channel goes below zero, and above."""
    room = caution * (seen.likely_reach - seen.reach)
    down = np.minimum(room - seen.low, -seen.least) * (seen.low.min() < 0)
    return np.stack([down, seen.high + room]).clip(0)


def _noise(layer: Layer, parts: list[Seen], candidates: np.ndarray, scheme: Scheme) -> np.ndarray:
    """For each set of factors, the noise in the layer's output over its signal."""
    matrix, by_group, seen = layer.matrix(), (layer.groups, -1), parts[0]
    energy, largest = np.square(matrix).sum(3), np.abs(matrix).max(3)
    variance = seen.rows.var(0).reshape(by_group)
    active = (seen.rows != 0).mean(0).reshape(by_group)
    signal = np.einsum("goi,gi->go", energy, variance)
    signal = signal + 0.01 * signal.mean() + 1e-30  # a silent output counts for little
    limit = PAIR_LIMIT / 2 if scheme.limits_pairs(layer.is_depthwise) else scheme.weight_limit
    found, extents = [], np.stack([_extents(part, 0.5) for part in parts])
    for factors in candidates:
        ends = (extents / factors).max(2)
        step = np.linalg.norm(ends.sum(1) / 255 if scheme.for_cpu else ends.max(1) / 127)
        factors = factors.reshape(by_group)
        of_input = step**2 * np.einsum("goi,gi->go", energy, active * factors**2)
        steps = (largest * factors[:, None]).max(2) / limit
        of_weight = steps**2 * matrix.shape[3] * (variance / factors**2).sum(1, keepdims=True)
        found.append(float(((of_input + of_weight) / signal).mean()))
    return np.array(found)
