"""Calibrates once, and then writes the graph with any set of its layers quantised."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._marks import Mark, layer_name
from ..graph._nodes import op_type, required_input
from ..graph._terms import read_terms, write_terms
from ..load._samples import Samples
from ..passes._precision import lower_precision
from ..passes._simplify import name_nodes
from ..passes.quantise._grid import Grid, Scheme
from ..passes.quantise._insert import RoundedWeight, insert_bias, insert_pairs, insert_weight
from ..passes.quantise._layers import Layer, obstacle, products
from ..passes.quantise._padding import pad_channels
from ..passes.quantise._placement import place
from ..passes.quantise._rewrites import keep_from_rewrites
from ..report import KeptInFp32, QuantisedLayer
from ._balance import equalise
from ._observe import multiply_adds, observe
from ._peaks import measure_peaks
from ._ranges import best_grid
from ._sums import forget_what_relu_removes
from ._weights import round_layer

_NUMBER_KEY = "trainops.number"  # finds a node again in a copy of the graph
_SAMPLES_FOR_PEAKS = 64
_FEW = 4  # layers, whose rounding is no step of its own


class Quantiser:
    """`model` is folded and in fp32. It is equalised in place, which keeps its function."""

    def __init__(
        self, model: ir.Model, samples: Samples, scheme: Scheme, float_precision: str, cast_io: bool
    ) -> None:
        self.model, self.scheme = model, scheme
        self.products = products(model)
        self.reasons = {node: obstacle(node, scheme) for node in self.products}
        if all(self.reasons.values()):
            reason = next(iter(self.reasons.values()), "it has no convolution and no dense layer")
            raise ExportError(f"No layer of the model can be {scheme.precision}: {reason}.")
        self.costs = dict(
            zip(self.products, multiply_adds(model, self.products, samples), strict=True)
        )
        rounded = place(model, self.layers, scheme).uses
        wanted = [*rounded]
        wanted += [v for node in self.layers for v in node.outputs if _is_added(v)]
        self._seen = observe(model, dict.fromkeys(wanted), samples)
        for node in (node for node in self.layers if required_input(node) not in self._seen):
            self.reasons[node] = "no sample reached it"
        self.scales = {}
        if scheme.precision == "int8":  # fp8 keeps the same digits at any magnitude
            with step("Equalising the channels"):
                forget_what_relu_removes(model, self._seen)
                self.scales = equalise(model, self.layers, rounded, self._seen, scheme)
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
        self._grids: dict[tuple[ir.Value, ...], Grid] = {}
        self._weights: dict[ir.Node, tuple[Grid, RoundedWeight]] = {}
        self.harm: dict[ir.Node, float] = {}  # estimated as each layer is first rounded
        self.harm_is_measured = False

    @property
    def layers(self) -> dict[ir.Node, None]:
        """Those that can be quantised, in order."""
        return dict.fromkeys(node for node in self.products if not self.reasons[node])

    def build(self, layers: Collection[ir.Node]) -> ir.Model:
        result = self._base.clone()
        twins = {node.metadata_props.pop(_NUMBER_KEY, None): node for node in result.graph}
        placement, grids = place(self.model, layers, self.scheme), {}

        def twin(node: ir.Node) -> ir.Node | None:  # none if it was merged with an equal one
            return twins.get(node.metadata_props.get(_NUMBER_KEY, ""))

        for group in placement.groups():
            if known := tuple(value for value in group if value in self._seen):
                if known not in self._grids:
                    self._grids[known] = best_grid(known, self._seen, self.scheme.activation_type)
                grids.update(dict.fromkeys(group, self._grids[known]))
        for value, grid in grids.items():
            insert_pairs([(n, i) for node, i in placement.uses[value] if (n := twin(node))], grid)
        rounded = self._round_all([n for n in layers if twin(n)], grids, twin)
        for layer in map(Layer, layers):
            if (node := twin(layer.node)) is None:
                continue
            weight = rounded[layer.node]
            insert_weight(node, weight)
            if weight.bias is not None and (at := layer.bias_place()) and (owner := twin(at[0])):
                input_step = required_input(required_input(node).producer(), 1).const_value.numpy()  # type: ignore[arg-type,union-attr]
                in_kernel = self.scheme.for_cpu and owner is node
                insert_bias(
                    owner, at[1], weight.bias, input_step * weight.steps if in_kernel else None
                )
        if self.scheme.for_cpu:
            pad_channels(result)
        write_terms(result, replace(read_terms(result), target=self.scheme.target))
        keep_from_rewrites(result)
        name_nodes(result)
        return result

    def rescaled(self, marks: list[Mark]) -> list[Mark]:
        factors = {name: tuple(scale.tolist()) for name, scale in self.scales.items()}
        return [replace(mark, scale=factors.get(mark.value, ())) for mark in marks]

    def describe(self, quantised: Collection[ir.Node], reason: str) -> list[QuantisedLayer]:
        """The most harmful first. `reason` is why the others that could be quantised are not."""
        total = sum(self.costs.values()) or 1
        found = [
            QuantisedLayer(
                layer_name(node),
                node.op_type,
                self.costs[node] / total,
                self.harm.get(node),
                "" if node in quantised else self.reasons[node] or reason,
            )
            for node in self.products
        ]
        return sorted(found, key=lambda layer: -(layer.harm or 0))

    def _round_all(
        self,
        nodes: list[ir.Node],
        grids: Mapping[ir.Value, Grid],
        twin: Callable[[ir.Node], Any],
    ) -> dict[ir.Node, RoundedWeight]:
        """A weight is rounded again only if its input's grid has changed."""
        layers = [Layer(node) for node in nodes]
        stale = [x for x in layers if self._weights.get(x.node, (None,))[0] != grids[x.input]]
        with step("Rounding the weights") if len(stale) > _FEW else nullcontext() as done:
            for index, layer in enumerate(stale):
                grid, dtype = grids[layer.input], twin(layer.node).inputs[0].dtype.numpy()
                weight, harm = round_layer(layer, self._seen[layer.input], grid, self.scheme, dtype)
                self._weights[layer.node] = grid, weight
                self.harm.setdefault(layer.node, harm)
                if done:
                    done((index + 1) / len(stale))
        return {node: self._weights[node][1] for node in nodes}


def _is_added(value: ir.Value) -> bool:
    """Either side of a sum may become the residual, once other layers have gone back to floats."""
    sums = [node for node, _ in value.uses() if op_type(node) == "Add"]
    return any(all(op_type(v.producer()) == "Conv" for v in node.inputs if v) for node in sums)
