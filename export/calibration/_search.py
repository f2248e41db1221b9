"""Chooses the layers that are quantised: as many as keep the budget, and gain speed."""

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._flow import after_selection
from ..graph._marks import layer_name
from ..load._samples import Samples
from ..passes.quantise._layers import Layer, has_plain_weights, rounded_inputs
from ..report import Budget, QuantisedLayer
from ..runtimes._integer_kernels import in_integer_kernels
from ..timing._race import CALL_MS, Contestant, race
from ._budget import Split
from ._harm import Harm
from ._measures import Measure
from ._quantiser import Quantiser
from ._storing import choices_to_store, with_stored
from ._tuning import tune

_LEAST_CUT, _MOST_CUT = 1.15, 4  # of the harm, from one try to the next
_FAST = 2  # times fp32's speed, from which on no part is tried in floats
_GAIN = 0.04  # of the time, which a part in floats must save
_PARTS = 4
_HARMED_WORK, _HARMED_SAMPLES = 5e10, (6, 48)
_DEAR = 0.1  # of the outputs' variance, for all multiply-adds
_MOST_SPARED = 0.1  # of the multiply-adds; the budget may take more
_SPARED = "it does much harm for its size"


class Search:
    """The samples that judge only say how far to go along an order that others have set.

    It ends at the first choice that holds, and gives no layer back: among many tries on few
    samples, some are lucky. If it `spares`, layers that do much harm for their size stay in floats
    in any case.
    """

    def __init__(self, quantiser: Quantiser, measure: Measure, split: Split, spares: bool) -> None:
        self._quantiser, self._measure = quantiser, measure
        self._reasons = dict(quantiser.reasons)
        self._trials: dict[frozenset[ir.Node], Budget] = {}
        self._fused: set[frozenset[ir.Node]] = set()
        self._calibration = split.calibration
        if not measure.sees_selected_rows:
            picked = after_selection(quantiser.model)
            unjudged = [node for node in self.layers if node.outputs[0].name in picked]
            self._leave(unjudged, "its rows are picked by the data, so the budget cannot see it")
        self._leave_unfused()
        ranking = quantiser.affordable(split.ranking, _HARMED_WORK, *_HARMED_SAMPLES)
        self._harm = Harm(quantiser, self.layers, ranking)
        is_needed = not self._suffices(self.layers)
        if is_needed and tune(quantiser, self.layers, split.calibration, self._harm):
            self._trials.clear()
            self._harm = Harm(quantiser, self.layers, ranking)
        self._choices, self._harms, self._at = [self.layers], [self._harm.total], 0
        cheap, spent = 0, 0.0
        for returned, left, cost in self._harm.order():
            if _has_product(rest := [node for node in self._choices[-1] if node not in returned]):
                is_cheap = self._harms[-1] - left > _DEAR * cost
                is_cheap = is_cheap and (spent := spent + cost) < _MOST_SPARED
                cheap += spares and is_cheap and cheap == len(self._choices) - 1
                self._choices.append(rest)
                self._harms.append(left)
        self._go_to(cheap, _SPARED)
        self._keep_budget()

    @property
    def layers(self) -> list[ir.Node]:
        return [node for node, reason in self._reasons.items() if not reason]

    @property
    def budget(self) -> Budget:
        return self._trial(self.layers)

    def return_slow(self, fp32: ir.Model, samples: Samples) -> None:
        """Tries parts of the network in floats, one after the other, and keeps those that gain."""
        with step("Timing the parts that may be faster in floats") as done:
            best = Contestant(self._quantiser.build(self.layers)[0], samples)
            own, exact, _ = race(best, Contestant(fp32, samples))
            parts = [] if exact > _FAST * own or own < 2 * CALL_MS else list(self._parts())
            for count, part in enumerate(parts, 1):
                rest = [node for node in self.layers if node not in part]
                if len(rest) < len(self.layers) and _has_product(rest):
                    other = Contestant(self._quantiser.build(rest)[0], samples)
                    races = (race(best, other, is_brief) for is_brief in (True, False))
                    if all(times.second_wins(_GAIN) for times in races) and self._suffices(rest):
                        self._leave(part, "it is faster in floats")
                        best = other
                done(count / len(parts))

    def result(self) -> ir.Model:
        """The weights of large layers in floats are stored in 8 bits, if the budget allows."""
        self._keep_budget()
        choices = []
        if self._quantiser.scheme.for_cpu and self.budget.holds:
            spent = max(self.budget.spent, 1e-9) ** self._measure.power
            room = self._harms[self._at] * (1 / spent - 1) / 2  # half of what the budget has left
            choices = choices_to_store(self._harm, self.layers, room)
        for stored, model in with_stored(self._quantiser, self.layers, choices, self._calibration):
            with step(f"Judging with {len(stored)} more weights in 8 bits"):
                budget = self._measure.of(model)
            if budget.holds:
                self._trials[frozenset(self.layers)] = budget
                for node in stored:
                    self._reasons[node] += "; only its weight is stored in 8 bits"
                return model
        return self._quantiser.build(self.layers)[0]

    def describe(self) -> list[QuantisedLayer]:
        """The most harmful first."""
        found = []
        for node, reason in self._reasons.items():
            harm = self._harm.of(node) ** 0.5 if node in self._harm.layers else None
            share = self._quantiser.share_of(node)
            found.append(QuantisedLayer(layer_name(node), node.op_type, share, harm, reason))
        return sorted(found, key=lambda layer: -(layer.harm or 0))

    def _leave(self, layers: list[ir.Node], reason: str) -> None:
        self._reasons.update((node, reason) for node in layers if not self._reasons[node])
        if not _has_product(self.layers):
            raise ExportError(f"No layer of the model can be quantised: {reason}.")

    def _leave_unfused(self) -> None:
        """A layer that the runtime multiplies in floats has the harm of rounding for nothing."""
        while self._quantiser.scheme.for_cpu and frozenset(self.layers) not in self._fused:
            model, twins = self._quantiser.build(self.layers)
            own = {twins[node]: node for node in self.layers if rounded_inputs(node)}
            fused = in_integer_kernels(model, list(own))
            if not (unfused := [node for twin, node in own.items() if twin not in fused]):
                self._fused.add(frozenset(self.layers))
            self._leave(unfused, "ONNX Runtime runs it in no integer kernel")

    def _trial(self, layers: list[ir.Node]) -> Budget:
        if (key := frozenset(layers)) not in self._trials:
            model = self._quantiser.build(layers)[0]
            with step(f"Judging with {len(self._reasons) - len(layers)} layers in floats"):
                self._trials[key] = self._measure.of(model)
        return self._trials[key]

    def _suffices(self, layers: list[ir.Node]) -> bool:
        return self._trial(layers).holds

    def _go_to(self, choice: int, reason: str) -> None:
        self._at = choice
        self._leave([node for node in self.layers if node not in self._choices[choice]], reason)

    def _keep_budget(self) -> None:
        for tries in itertools.count(1):
            if self.budget.holds:
                self._leave_unfused()
            if self.budget.holds:
                return
            excess = self.budget.spent**self._measure.power
            choice = next_choice(self._harms, self._at, excess, tries)
            while not _has_product([n for n in self._choices[choice] if not self._reasons[n]]):
                choice -= 1  # its layers have left for other reasons
            if choice == self._at:
                return
            self._go_to(choice, "the accuracy budget needs it")

    def _parts(self) -> Iterator[list[ir.Node]]:
        """Kinds of layers that often lose, and then runs of layers."""
        layers = [node for node in self.layers if rounded_inputs(node)]
        grouped = [Layer(n) for n in layers if has_plain_weights(n) and Layer(n).groups > 1]
        yield [node for node in layers if len(rounded_inputs(node)) == 2]
        yield [layer.node for layer in grouped if not layer.is_depthwise]
        yield [layer.node for layer in grouped if layer.is_depthwise]
        yield layers[:1]
        yield layers[: len(layers) // 10]
        size = -(-len(layers) // _PARTS)
        yield from (layers[start : start + size] for start in range(0, len(layers), size))


def next_choice(harms: list[float], at: int, excess: float, tries: int) -> int:
    """After so many tries that failed, the last of them with `excess` times too much harm.

    It goes half the way, since that figure is noisy and there is no way back. The least step
    grows, so that few tries are near enough to the budget to hold by luck.
    """
    cut = max(min(excess**0.5, _MOST_CUT), _LEAST_CUT**tries)
    return next((n for n, harm in enumerate(harms) if harm * cut < harms[at]), len(harms) - 1)


def _has_product(layers: list[ir.Node]) -> bool:
    return any(map(rounded_inputs, layers))
