"""Calibrates once, and then writes the graph with any set of its layers quantised."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError, listing
from ..core._progress import step
from ..graph._flow import on_data
from ..graph._marks import SHARE_KEY, Mark, layer_name
from ..graph._nodes import op_type, required_input
from ..graph._terms import read_terms, write_terms
from ..load._samples import Samples
from ..passes._precision import lower_precision
from ..passes._simplify import name_nodes
from ..passes.quantise._equalise import Stretch, undo
from ..passes.quantise._forms import choose_forms
from ..passes.quantise._gates import scaled_gate, write_as_conv
from ..passes.quantise._grid import Grid, Scheme
from ..passes.quantise._insert import (
    RoundedWeight,
    input_step,
    insert_bias,
    insert_pairs,
    insert_table,
    insert_weight,
)
from ..passes.quantise._layers import (
    Layer,
    has_plain_weights,
    obstacle,
    products,
    rounded_inputs,
    tables,
)
from ..passes.quantise._padding import pad_channels
from ..passes.quantise._placement import Placement, place
from ..passes.quantise._rewrites import keep_from_rewrites
from ..report import KeptInFp32
from ._balance import Balance
from ._observe import multiply_adds, observe
from ._peaks import measure_peaks
from ._probe import sensitivities
from ._ranges import best_grid, span_that_matters
from ._sums import forget_what_relu_removes
from ._torch_graph import TorchGraph
from ._weights import round_layer, round_table

_NUMBER_KEY = "trainops.number"  # finds a node again in a copy of the graph
_CALIBRATION_WORK, _CALIBRATION_SAMPLES = 1.5e12, (48, 256)
_BACKWARD_WORK, _BACKWARD_SAMPLES = 2e10, (4, 16)
_SAMPLES_FOR_PEAKS = 64
_FEW = 4  # layers, whose rounding is no step of its own


@dataclass
class Rounding:
    """All that a set of layers rounds, in terms of the float graph."""

    placement: Placement
    grids: dict[ir.Value, Grid]
    groups: list[tuple[ir.Value, ...]]  # the values that share a grid
    weights: dict[ir.Node, RoundedWeight]


@dataclass
class _Tuned:
    """A block whose roundings make up for each other, so that they are right only all together."""

    nodes: Sequence[ir.Node]
    layers: set[ir.Node] = field(default_factory=set)
    grids: dict[tuple[ir.Value, ...], Grid] = field(default_factory=dict)
    weights: dict[ir.Node, tuple[Grid | None, RoundedWeight]] = field(default_factory=dict)


class Quantiser:
    """`model` is folded and in fp32. It is equalised in place, which keeps its function."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        scheme: Scheme,
        float_precision: str,
        cast_io: bool = False,
        keep_float: Sequence[str] = (),
    ) -> None:
        self.model, self.scheme = model, scheme
        choose_forms(model, scheme)
        own, data = products(model), on_data(model)
        self.reasons = {node: obstacle(node, scheme, data) for node in own + tables(model)}
        for pattern in keep_float:
            self.reasons.update(dict.fromkeys(_named(self.reasons, pattern), "you asked for that"))
        if all(self.reasons[node] for node in own):
            reason = self.reasons[own[0]] if own else "it has no convolution and no dense layer"
            raise ExportError(f"No layer of the model can be {scheme.precision}: {reason}.")
        self.costs = dict.fromkeys(self.reasons, 0.0)  # multiply-adds for one sample
        self.costs.update(zip(own, multiply_adds(model, own, samples), strict=True))
        samples = self.affordable(samples, _CALIBRATION_WORK, *_CALIBRATION_SAMPLES)
        self.samples = len(samples)
        self._calibrate(samples)
        self.graph = TorchGraph(model, samples)
        for number, node in enumerate(model.graph):
            node.metadata_props[_NUMBER_KEY] = str(number)
        self._base = model.clone()
        self.kept_in_fp32: list[KeptInFp32] = []
        if float_precision != "fp32":
            with step(f"Converting the rest to {float_precision}"):
                peaks = measure_peaks(model, samples.split(_SAMPLES_FOR_PEAKS)[0])
                self.kept_in_fp32 = lower_precision(
                    self._base, float_precision, peaks, cast_io, False
                )
        twins = self._twins(self._base)
        self._types = {n: twins[n].outputs[0].dtype for n in self.reasons if n in twins}
        self._grids: dict[tuple[ir.Value, ...], Grid] = {}
        self._weights: dict[ir.Node, tuple[Grid | None, RoundedWeight]] = {}
        self._tuned: list[_Tuned] = []

    @property
    def layers(self) -> list[ir.Node]:
        """Those that can be quantised: the products in order, and then the tables."""
        return [node for node, reason in self.reasons.items() if not reason]

    def share_of(self, layer: ir.Node) -> float:
        return self.costs[layer] / (sum(self.costs.values()) or 1)

    def affordable(self, samples: Samples, work: float, least: int, most: int) -> Samples:
        """As many as take about so many multiply-adds."""
        count = int(work / (sum(self.costs.values()) or 1))
        return samples.split(min(max(count, least), most))[0]

    def few(self, samples: Samples) -> Samples:
        """For a backward pass."""
        return self.affordable(samples, _BACKWARD_WORK, *_BACKWARD_SAMPLES)

    def rounding(self, layers: Collection[ir.Node]) -> Rounding:
        placement, grids, groups = place(self.model, layers, self.scheme), {}, []
        blocks = self.tuned_for(layers)
        tuned_grids = {group: grid for block in blocks for group, grid in block.grids.items()}
        for group in placement.groups():
            if known := tuple(value for value in group if value in self._seen):
                if known not in self._grids:
                    self._grids[known] = best_grid(known, self._seen, self.scheme.activation_type)
                grids.update(dict.fromkeys(group, tuned_grids.get(known, self._grids[known])))
                groups.append(known)
        weighted = [
            node for node in layers if node in self._types and len(rounded_inputs(node)) < 2
        ]
        tuned = {
            node: weight
            for block in blocks
            for node, (grid, weight) in block.weights.items()
            if grids.get(required_input(node)) == grid
        }
        weights = self._round_all([node for node in weighted if node not in tuned], grids) | tuned
        return Rounding(placement, grids, groups, {node: weights[node] for node in weighted})

    def adopt(self, tuned: Rounding, blocks: Sequence[Sequence[ir.Node]]) -> None:
        self._tuned += map(_Tuned, blocks)
        uses, quantised = tuned.placement.uses, set().union(*tuned.placement.owners.values())
        for block in self._tuned:
            nodes = set(block.nodes)
            block.layers = nodes & {*quantised, *tuned.weights}
            for group in tuned.groups:
                if all(node in nodes for value in group for node, _ in uses[value]):
                    block.grids[group] = tuned.grids[group[0]]
            for node in nodes & tuned.weights.keys():
                block.weights[node] = tuned.grids.get(required_input(node)), tuned.weights[node]

    def tuned_for(self, layers: Collection[ir.Node]) -> list[_Tuned]:
        """Once a layer of a block is in floats, the others would make up for nothing."""
        return [block for block in self._tuned if block.layers.issubset(layers)]

    def build(self, layers: Collection[ir.Node]) -> tuple[ir.Model, dict[ir.Node, ir.Node]]:
        """Also returns, for each node of the float graph, the one that stands for it."""
        result, rounding = self._base.clone(), self.rounding(layers)
        twins = self._twins(result)
        for node in result.graph:
            node.metadata_props.pop(_NUMBER_KEY, None)
        for stretch, factors in self._divided:
            if self._is_undone(stretch, layers):
                undo(stretch, factors, twins)
        for value, grid in rounding.grids.items():
            uses = rounding.placement.uses[value]
            insert_pairs([(twins[node], index) for node, index in uses if node in twins], grid)
        for node, weight in rounding.weights.items():
            self._insert(node, twins, weight)
        for node in (node for node in layers if node in twins):
            twins[node].metadata_props[SHARE_KEY] = f"{self.share_of(node):.6g}"
        for node in rounding.placement.followers:
            if op_type(node) == "HardSigmoid" or scaled_gate(node):
                write_as_conv(twins[node])
        if self.scheme.for_cpu:
            pad_channels(result)
        write_terms(result, replace(read_terms(result), target=self.scheme.target))
        keep_from_rewrites(result)
        name_nodes(result)
        return result, twins

    def rescaled(self, marks: list[Mark], layers: Collection[ir.Node]) -> list[Mark]:
        factors = {
            value.name: tuple((1 / own).tolist())
            for stretch, own in self._divided
            if not self._is_undone(stretch, layers)
            for value in stretch.values
            if value not in stretch.after_smooth
        }
        for block in self.tuned_for(layers):  # parity must judge its layers together
            read = {value for node in block.nodes for value in node.inputs}
            inside = {v.name for node in block.nodes for v in node.outputs if v in read}
            marks = [mark for mark in marks if mark.value not in inside]
        return [replace(mark, scale=factors.get(mark.value, ())) for mark in marks]

    def _calibrate(self, samples: Samples) -> None:
        placement = place(self.model, self.layers, self.scheme)
        wanted = [*placement.uses, *(v for n in self.layers for v in n.outputs if _is_added(v))]
        self._seen = seen = observe(self.model, dict.fromkeys(wanted), samples)
        for node in self.layers:
            if any(node.inputs[index] not in seen for index in rounded_inputs(node)):
                self.reasons[node] = "no sample reached it"
        for value in seen:
            seen[value] = seen[value].clipped(*span_that_matters(value))
        self._divided: list[tuple[Stretch, np.ndarray]] = []
        self.equalised = 0
        if self.scheme.precision == "int8":  # fp8 keeps the same digits at any magnitude
            with step("Finding what the outputs depend on"):
                of_layers = self._find_sensitivities(self.few(samples))
            with step("Equalising the channels"):
                forget_what_relu_removes(self.model, seen)
                given = placement, seen, of_layers, self.scheme, sum(self.costs.values())
                balance = Balance(self.model, self.layers, *given)
            self._divided, self.equalised = balance.divided, balance.count

    def _find_sensitivities(self, samples: Samples) -> dict[ir.Node, np.ndarray]:
        """Records those of the activations, and returns those of the layers' outputs."""
        layers = [Layer(node) for node in self.layers if has_plain_weights(node)]
        wanted = [(value, own.axis, len(own.low)) for value, own in self._seen.items()]
        wanted += [(x.node.outputs[0], x.input_axis, x.weight.shape[x.axis]) for x in layers]
        found = iter(sensitivities(TorchGraph(self.model, samples), samples, wanted))
        for own in self._seen.values():
            own.sensitivity = next(found)
        return {layer.node: next(found) for layer in layers}

    def _is_undone(self, stretch: Stretch, layers: Collection[ir.Node]) -> bool:
        is_float = not any(layer.node in layers for layer in stretch.writers + stretch.readers)
        return self.scheme.for_cpu and bool(stretch.added) and is_float

    def _twins(self, copy: ir.Model) -> dict[ir.Node, ir.Node]:
        """A node has none if it was merged with an equal one."""
        found = {node.metadata_props.get(_NUMBER_KEY): node for node in copy.graph}
        numbers = ((node, node.metadata_props[_NUMBER_KEY]) for node in self.model.graph)
        return {node: found[number] for node, number in numbers if number in found}

    def _insert(self, node: ir.Node, twins: dict[ir.Node, ir.Node], weight: RoundedWeight) -> None:
        if node.op_type == "Gather":
            insert_table(twins[node], weight, self.scheme.for_cpu)
            return
        insert_weight(twins[node], weight)
        if weight.bias is not None and (at := Layer(node).bias_place()) and at[0] in twins:
            in_kernel = self.scheme.for_cpu and at[0] is node
            steps = input_step(twins[node]) * weight.steps if in_kernel else None
            insert_bias(twins[at[0]], at[1], weight.bias, steps)

    def _round_all(
        self, nodes: list[ir.Node], grids: dict[ir.Value, Grid]
    ) -> dict[ir.Node, RoundedWeight]:
        """A weight is rounded again only if its input's grid has changed."""
        wanted = {node: grids.get(required_input(node)) for node in nodes}
        stale = [n for n in nodes if n not in self._weights or self._weights[n][0] != wanted[n]]
        with step("Rounding the weights") if len(stale) > _FEW else nullcontext() as done:
            for index, node in enumerate(stale):
                x, dtype = required_input(node), self._types[node].numpy()  # type: ignore[union-attr]
                if grid := wanted[node]:
                    weight = round_layer(Layer(node), self._seen[x], grid, self.scheme, dtype)
                else:
                    weight = round_table(x.const_value.numpy(), dtype)  # type: ignore[union-attr]
                self._weights[node] = grid, weight
                if done:
                    done((index + 1) / len(stale))
        return {node: self._weights[node][1] for node in nodes}


def _named(layers: Iterable[ir.Node], pattern: str) -> list[ir.Node]:
    """By the layer's own name or that of a module around it, with wildcards."""
    names = {node: layer_name(node) for node in layers}
    found = [
        node
        for node, name in names.items()
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./]*")
    ]
    if not found:
        known = listing(list(dict.fromkeys(names.values())), 8)
        raise ExportError(f"--keep-float {pattern} names no layer. The model has {known}.")
    return found


def _is_added(value: ir.Value) -> bool:
    """Either side of a sum may become the residual, once other layers have gone back to floats."""
    sums = [node for node, _ in value.uses() if op_type(node) == "Add"]
    return any(all(op_type(v.producer()) == "Conv" for v in node.inputs if v) for node in sums)
