"""Tunes the rounding of a block of layers against the float graph's own results, with no labels.

Codes, biases and steps follow the gradient, which passes straight through the rounding. An error in
each channel counts by how much the model's outputs depend on it. A block keeps what it learnt only
if that helps on samples which it did not learn from.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..core._progress import step
from ..load._samples import Samples
from ..passes.quantise._grid import PAIR_LIMIT, Grid, Scheme
from ..passes.quantise._insert import RoundedWeight
from ..passes.quantise._layers import Layer
from ._harm import Harm
from ._probe import gradients
from ._quantiser import Quantiser, Rounding
from ._ranges import within_clips
from ._torch_graph import TorchGraph, Values

_LAYERS = 3  # in a block, at least
_STEPS = {"cpu": 100, "cuda": 600}  # of the optimiser, for one block
_WORK = {"cpu": 1.5e11, "cuda": 3e14}  # multiply-adds of all forward passes
_LEAST_HARM = 0.05  # of all harm: a block with less is not worth the time
_STEP_HARM = 2e-4  # a step that does less keeps its room for unseen samples
_SAMPLES = 12, 96


@dataclass
class Block:
    nodes: list[ir.Node]
    results: list[ir.Value]


def tune(quantiser: Quantiser, layers: list[ir.Node], samples: Samples, harm: Harm) -> int:
    """Returns how many blocks it improved. It takes those with the most harm for their work."""
    graph, rounding = quantiser.graph, quantiser.rounding(layers)
    if quantiser.scheme.precision != "int8" or len(samples) < _SAMPLES[0]:
        return 0
    blocks = list(_blocks(graph, set(layers)))
    chosen = _worth_it(blocks, quantiser, rounding, harm)
    if not chosen:
        return 0
    few = quantiser.affordable(samples, _WORK[graph.device.type] / 2, *_SAMPLES)
    weights = _importance(quantiser, few, [v for index in chosen for v in blocks[index].results])
    batches, improved = graph.given_for(few), []
    with step("Tuning the rounding") as done:
        for index, block in enumerate(blocks[: max(chosen) + 1]):
            later = {v for each in blocks[index:] for node in each.nodes for v in node.inputs}
            for number, before in enumerate(batches):
                with torch.no_grad():
                    graph.run(block.nodes, values := dict(before))
                batches[number] = {
                    v: x
                    for v, x in values.items()
                    if v in block.results or (v in before and v in later)
                }
            if index in chosen:
                tuner = _Tuner(block, graph, rounding, quantiser.scheme, harm, weights)
                if tuner.run(batches, _STEPS[graph.device.type]):
                    improved.append(block.nodes)
                done((chosen.index(index) + 1) / len(chosen))
    quantiser.adopt(rounding, improved)
    return len(improved)


def _blocks(graph: TorchGraph, layers: set[ir.Node]) -> Iterator[Block]:
    """Cut where one value is live. The longer a block gets, the more may be."""
    last = {value: node for node in graph.nodes for value in node.inputs}
    nodes: list[ir.Node] = []
    live: set[ir.Value | None] = set()
    count = 0
    for node in graph.nodes:
        nodes.append(node)
        count += node in layers
        live = {v for v in (*live, *node.outputs) if last.get(v, node) is not node}
        # Not between a layer and its bias.
        if (len(live) <= count // _LAYERS and count and node not in layers) or node is graph.nodes[
            -1
        ]:
            made = [value for each in nodes for value in each.outputs]
            yield Block(nodes, [value for value in made if value in live or value in graph.ends])
            nodes, count = [], 0


def _worth_it(
    blocks: list[Block], quantiser: Quantiser, rounding: Rounding, harm: Harm
) -> list[int]:
    harms, works, device = [], [], quantiser.graph.device.type
    for block in blocks:
        values = dict.fromkeys(v for n in block.nodes for v in n.inputs if v in rounding.grids)
        of_weights = sum(harm.of_weights[node] for node in block.nodes if node in rounding.weights)
        harms.append(of_weights + sum(harm.of_values[value] for value in values if value))
        works.append(2 * _STEPS[device] * sum(quantiser.costs.get(n, 0) for n in block.nodes) + 1)
    chosen, left = [], _WORK[device]
    least = sum(harms) * min(_LEAST_HARM, 1 / len(blocks))
    for index in sorted(range(len(blocks)), key=lambda index: -harms[index] / works[index]):
        if harms[index] >= least and 1 < works[index] <= left:
            chosen.append(index)
            left -= works[index]
    return sorted(chosen)


def _importance(quantiser: Quantiser, samples: Samples, values: list[ir.Value]) -> Values:
    """Of each channel, where the channels are known, and else of the whole value."""
    found: Values = {}
    for _, slopes in gradients(quantiser.graph, quantiser.few(samples), values):
        for value, slope in slopes.items():
            axis, shape = 2 if slope.ndim == 3 else 1, value.shape
            is_known = shape is not None and len(shape) > axis and shape.is_static(axis)
            others = [other for other in range(slope.ndim) if other != axis or not is_known]
            found[value] = found.get(value, 0) + slope.square().mean(others, keepdim=True)
    return found


class _Weight:
    def __init__(
        self, layer: Layer, start: RoundedWeight, grid: Grid, scheme: Scheme, graph: TorchGraph
    ) -> None:
        self._start, codes = start, start.codes.astype(np.float32)
        self._steps = graph.tensor(start.steps.astype(np.float32).reshape(start.step_shape))
        exact = layer.weight / self._steps.cpu().numpy()
        self.codes = graph.tensor(codes + (exact - codes).clip(-0.45, 0.45)).requires_grad_()
        others = tuple(axis for axis in range(codes.ndim) if axis != start.axis)
        ends = []
        for signed in -codes, codes:  # the largest code of a sign keeps the others within the pair
            limit = PAIR_LIMIT - signed.max(others, keepdims=True).clip(PAIR_LIMIT / 2)
            has_pairs = scheme.limits_pairs(layer.is_depthwise)
            ends.append(np.maximum(signed, limit if has_pairs else scheme.weight_limit))
        self._ends = graph.tensor(-ends[0]), graph.tensor(ends[1])
        # A bias moves in units of the noise that rounding the input leaves in its channel.
        noise = np.sqrt(np.square(layer.weight).sum(others) / 12) * grid.step
        self._unit = graph.tensor(noise.astype(np.float32))
        self.shift = torch.zeros_like(self._unit, requires_grad=True)

    def weight(self) -> Tensor:
        return _rounded(self.codes).clamp(*self._ends) * self._steps

    def bias(self) -> Tensor:
        assert self._start.bias is not None
        return self._unit.new_tensor(self._start.bias) + self.shift * self._unit

    @torch.no_grad()
    def result(self) -> RoundedWeight:
        codes = self.codes.round().clamp(*self._ends).to(torch.int8).cpu().numpy()
        bias = None if self._start.bias is None else self.bias().double().cpu().numpy()
        return replace(self._start, codes=codes, bias=bias)


class _Tuner:
    def __init__(
        self,
        block: Block,
        graph: TorchGraph,
        rounding: Rounding,
        scheme: Scheme,
        harm: Harm,
        importance: Values,
    ) -> None:
        self._block, self._graph, self._rounding = block, graph, rounding
        self._importance = {v: importance[v] for v in block.results if v in importance}
        own, uses = set(block.nodes), rounding.placement.uses
        self._weights, self._biases = {}, {}
        for node in (n for n in block.nodes if n in rounding.weights and n.op_type != "Gather"):
            layer, start = Layer(node), rounding.weights[node]
            self._weights[node] = _Weight(layer, start, rounding.grids[layer.input], scheme, graph)
            if start.bias is not None and (place := layer.bias_place()):
                self._biases[place[0]] = place[1], self._weights[node]
        self._scales = {  # the logarithm of a factor for each step that only this block uses
            group: torch.zeros((), device=graph.device, requires_grad=True)
            for group in rounding.groups
            if all(node in own for value in group for node, _ in uses[value])
            and sum(harm.of_values[value] for value in group) > _STEP_HARM
        }
        self._scale_of = {v: scale for group, scale in self._scales.items() for v in group}
        self._rounded: Values = {}

    def run(self, batches: list[Values], steps: int) -> bool:
        """Whether it changed the rounding."""
        unseen, seen = batches[: len(batches) // 4], batches[len(batches) // 4 :]
        before = self._mean_loss(unseen)
        if not (self._weights and 0 < before < math.inf):
            return False
        groups = [
            {"params": [weight.codes for weight in self._weights.values()], "lr": 2 / steps},
            {"params": [weight.shift for weight in self._weights.values()], "lr": 2 / steps},
            {"params": list(self._scales.values()), "lr": 2 / steps},
        ]
        optimiser = torch.optim.Adam(groups, eps=1e-12)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        with torch.enable_grad():
            for index in range(steps):
                optimiser.zero_grad()
                (self._loss(seen[index % len(seen)]) / before).backward()
                optimiser.step()
                schedule.step()
        after = self._mean_loss(unseen)
        if not after < 0.97 * before:
            return False
        rounding = self._rounding
        rounding.weights.update((node, weight.result()) for node, weight in self._weights.items())
        for group, scale in self._scales.items():
            grid = rounding.grids[group[0]]
            grid = replace(grid, step=grid.step * math.exp(scale.item()))
            rounding.grids.update(dict.fromkeys(group, within_clips(grid, group)))
        return True

    @torch.no_grad()
    def _mean_loss(self, batches: list[Values]) -> float:
        return sum(float(self._loss(batch)) for batch in batches) / max(len(batches), 1)

    def _loss(self, exact: Values) -> Tensor:
        self._rounded.clear()
        self._graph.run(self._block.nodes, values := dict(exact), self._change)
        loss = torch.zeros((), device=self._graph.device)
        for value, importance in self._importance.items():
            errors = (values[value] - exact[value]).nan_to_num(0, 0, 0)
            loss = loss + (errors.square() * importance).sum()
        return loss

    def _change(self, node: ir.Node, inputs: list[Tensor | None]) -> None:
        rounding = self._rounding
        for index, (value, x) in enumerate(zip(node.inputs, inputs, strict=True)):
            if value in rounding.grids and (node, index) in rounding.placement.uses[value]:
                assert value is not None and x is not None
                if value not in self._rounded:
                    self._rounded[value] = self._activation(value, x)
                inputs[index] = self._rounded[value]
        if node in self._weights:
            inputs[1] = self._weights[node].weight()
        if node in self._biases:
            index, weight = self._biases[node]
            inputs[index : index + 1] = [weight.bias()]

    def _activation(self, value: ir.Value, x: Tensor) -> Tensor:
        grid = self._rounding.grids[value]
        size = grid.step * self._scale_of[value].exp() if value in self._scale_of else grid.step
        low, high = (
            end - grid.zero for end in (np.iinfo(grid.dtype).min, np.iinfo(grid.dtype).max)
        )
        return _rounded((x / size).clamp(low, high)) * size


def _rounded(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach()
