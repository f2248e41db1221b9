"""Chooses how far to even out the channels of each activation.

Dividing a channel by its range helps the activation's rounding, and harms that of the weights which
take the factor up. So the ranges are raised to the power that does the least harm after both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from ..graph._nodes import op_type, readers, required_input
from ..passes.quantise._equalise import Stretch, divide, stretches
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

_POWERS = (0.25, 0.5, 0.75, 1)
_GIVE_CODES = ("Conv", "Relu", "Clip", "MaxPool", "AveragePool", "Concat")
_BELOW = 4
_WIDEST = 256  # a channel that the data left silent may yet speak
_WORTH_IT, _WORTH_FUSING = 0.9, 0.5  # of the harm: for no new node, and for one that TensorRT fuses
# On a CPU, a rounded value takes the time of so many multiply-adds, and a new node half of that.
_VALUE_COST = 60
_PRICE = 0.02  # of the outputs' variance, for twice the time


class Balance:
    """Changes the model and `seen`. `placement` is that of all the layers, from before.

    `sensitivities` are those of each layer's output channels, and `work` the multiply-adds.
    """

    def __init__(
        self,
        model: ir.Model,
        layers: Collection[ir.Node],
        placement: Placement,
        seen: dict[ir.Value, Seen],
        sensitivities: dict[ir.Node, np.ndarray],
        scheme: Scheme,
        work: float,
    ) -> None:
        self._sensitivities = sensitivities
        self._time = work + _VALUE_COST * sum(own.size for own in seen.values())
        self._placement, self._seen, self._scheme = placement, seen, scheme
        self._layers = dict.fromkeys(filter(has_plain_weights, layers))
        self.divided: list[tuple[Stretch, np.ndarray]] = []  # with its factors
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
        seen, channels = self._seen, stretch.values[0].shape[1]  # type: ignore[index]
        layers = [layer for layer in stretch.readers if layer.node in self._layers]
        rounded = [seen[v] for v in stretch.values if v in self._placement.uses and v in seen]
        sigmoids = [required_input(gate) for gate in stretch.gates if gate.op_type == "Sigmoid"]
        added = sum(seen[value].size for value in stretch.after_smooth + sigmoids if value in seen)
        factors = self._best_factors(
            [own for own in rounded if len(own.low) == channels],
            [(layer, seen[layer.input]) for layer in layers],
            max(added, bool(stretch.after_smooth)),
        )
        if factors is None:
            return stretch.values
        for node in (layer.node for layer in stretch.writers if layer.node in self._sensitivities):
            self._sensitivities[node] = self._sensitivities[node] * factors**2
        before = [seen.get(required_input(gate)) for gate in stretch.gates]
        divided = divide(stretch, factors)
        for gate, own in zip(stretch.gates, before, strict=True):
            if own:
                seen[required_input(gate)] = own.clipped(-GATE_REACH, GATE_REACH)
        for old, new in divided.items():
            if old in seen and seen[old].rows.shape[1] == len(factors):
                seen[new] = seen[old].divided(factors)
        self.divided.append((stretch, factors))
        self.count += len(divided)
        return list(divided.values())

    def _even_input(self, layers: list[Layer]) -> None:
        value, norm = layers[0].input, norm_before(layers)
        own = self._seen[value]
        shift = own.mean * bool(norm and all(map(takes_a_shift, layers)))
        own = own.shifted(shift) if shift.any() else own
        factors = self._best_factors([own], [(x, own) for x in layers], 0 if norm else own.size)
        if norm:
            factors = np.ones(len(shift)) if factors is None else factors
            rescale_in_norm(norm, layers, factors, shift)
        elif factors is not None and self._has_room_for_a_node(value, layers):
            self.divided.append((rescale_input(layers, factors), factors))
            value = layers[0].input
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
        own = self._seen[value]
        factors = self._best_factors([own] * (len(own.low) == len(layer.weight)), [], own.size)
        if factors is not None:
            self.divided.append((rescale_output(layer, factors), factors))
            self._seen[value] = self._seen[value].divided(factors)
            self.count += 1

    def _best_factors(
        self, values: list[Seen], layers: list[tuple[Layer, Seen]], added: int
    ) -> np.ndarray | None:
        """The `values` are rounded, the `layers` take the factors, and new nodes make `added`."""
        if not values:
            return None
        scheme, plain = self._scheme, np.ones((1, len(values[0].low)))
        worst = max(values, key=lambda own: _of_value(own, plain, scheme)[0])
        guides = [[worst], *([[own for _, own in layers], values] if len(values) > 1 else [])]
        shares = (each for guide in guides if guide for each in _shares(guide, scheme))
        candidates = np.stack([plain[0], *(each**power for each in shares for power in _POWERS)])
        harms = sum(_of_value(own, candidates, scheme) for own in values) + sum(
            _of_weight(layer, own, self._sensitivities[layer.node], candidates, scheme)
            for layer, own in layers
            if layer.node in self._sensitivities
        )
        assert isinstance(harms, np.ndarray)
        enough = harms[0] * (_WORTH_FUSING if added and not scheme.for_cpu else _WORTH_IT)
        price = scheme.for_cpu * _PRICE * added * _VALUE_COST / 2 / self._time
        return candidates[harms.argmin()] if harms.min() + price < enough else None


def _shares(values: list[Seen], scheme: Scheme) -> Iterator[np.ndarray]:
    """How far each channel reaches, beside the furthest.

    Unsigned codes share a zero point, so a few negative channels can take half of all channels'
    codes. It may be better to leave those less.
    """
    is_signed = any(own.low.min() < 0 for own in values)
    for below in (1, _BELOW) if scheme.for_cpu and is_signed else (1,):
        reaches = [(_extents(own, 1) * [[below], [1]]).max(0) for own in values]
        yield np.max([reach / (reach.max() or 1) for reach in reaches], 0).clip(1 / _WIDEST)


def _extents(seen: Seen, caution: float) -> np.ndarray:
    """How far each channel goes below zero, and above."""
    room = caution * (seen.likely_reach - seen.reach)
    down = np.minimum(room - seen.low, -seen.least) * (seen.low.min() < 0)
    return np.stack([down, seen.high + room]).clip(0)


def _of_value(seen: Seen, candidates: np.ndarray, scheme: Scheme) -> np.ndarray:
    """The harm of rounding it, for each set of factors."""
    ends = (_extents(seen, 0.5) / candidates[:, None]).max(2)
    steps = ends.sum(1) / 255 if scheme.for_cpu else ends.max(1) / 127
    return steps**2 / 12 * (candidates**2 @ seen.sensitivity)


def _of_weight(
    layer: Layer, seen: Seen, sensitivity: np.ndarray, candidates: np.ndarray, scheme: Scheme
) -> np.ndarray:
    matrix, by_group = layer.matrix(), (layer.groups, -1)
    largest, variance = np.abs(matrix).max(3), seen.rows.var(0).reshape(by_group)
    limit = PAIR_LIMIT / 2 if scheme.limits_pairs(layer.is_depthwise) else scheme.weight_limit
    found = []
    for factors in candidates.astype(np.float32).reshape(len(candidates), *by_group):
        steps = (largest * factors[:, None]).max(2) / limit
        noise = steps**2 / 12 * matrix.shape[3] * (variance / factors**2).sum(1, keepdims=True)
        found.append(noise.ravel() @ sensitivity)
    return np.array(found)
