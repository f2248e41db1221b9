"""How far each rounding moves the model's outputs, from one backward pass for each sample.

An error times its gradient is summed within each channel, and the squares of those are added. So
few samples tell it, and an error that is alike across a channel still counts in full.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..core._progress import step
from ..graph._nodes import required_input
from ..load._samples import Samples
from ..passes.quantise._grid import FP8, FP8_MAX, Grid
from ..passes.quantise._insert import RoundedWeight
from ..passes.quantise._layers import Layer
from ._probe import gradients, tempered
from ._quantiser import Quantiser, Rounding
from ._torch_graph import Values
from ._torch_ops import OPS

_LAYER_COST = 0.002  # of all multiply-adds: the changes of type around a layer in floats
_SIZE_COST = 0.1  # of all multiply-adds, for all of the weights


class Harm:
    """Shares of the outputs' variance, which add up."""

    def __init__(self, quantiser: Quantiser, layers: list[ir.Node], samples: Samples) -> None:
        self._quantiser, self.layers = quantiser, layers
        rounding = quantiser.rounding(layers)
        self._owners, batches = rounding.placement.owners, []
        wanted = [*rounding.grids, *(node.outputs[0] for node in rounding.weights)]
        with step("Measuring each layer's harm") as done:
            for values, slopes in gradients(quantiser.graph, samples, wanted):
                batches.append(list(self._of_batch(rounding, values, slopes)))
                done(min(2 * len(batches) / len(samples), 1))
        totals = iter(tempered(np.array(batches)).tolist())
        self.of_values = defaultdict(float, {value: next(totals) for value in rounding.grids})
        self.of_weights = defaultdict(float, {node: next(totals) for node in rounding.weights})

    @property
    def total(self) -> float:
        return sum(self.of_values.values()) + sum(self.of_weights.values())

    def of(self, layer: ir.Node) -> float:
        """When it alone is quantised."""
        values = (value for value, owners in self._owners.items() if layer in owners)
        return self.of_weights[layer] + sum(self.of_values[value] for value in values)

    def order(self) -> list[tuple[list[ir.Node], float, float]]:
        """Steps that return layers to floats, each with the harm left after it and its cost.

        Each takes away the most harm for its cost. A value is rounded until all of its owners are
        in floats, so those go together.
        """
        left = dict.fromkeys(self.layers)
        costs, steps = self._costs(), []
        harms = [({node}, self.of_weights[node]) for node in left]
        harms += [(owners & left.keys(), self.of_values[v]) for v, owners in self._owners.items()]
        while left:
            by_owners: dict[frozenset[ir.Node], float] = defaultdict(float)
            for owners, harm in harms:
                by_owners[frozenset(owners)] += harm
            touching = defaultdict(list)
            for group in by_owners:
                for node in group:
                    touching[node].append(group)
            gains = {}
            for group in filter(None, by_owners):
                inside = dict.fromkeys(g for node in group for g in touching[node] if g <= group)
                gains[group] = sum(by_owners[g] for g in inside) / sum(costs[n] for n in group)
            best = max(gains, key=lambda group: gains[group])
            harms = [(owners - best, harm) for owners, harm in harms if owners - best]
            returned = [node for node in left if node in best]
            steps.append((returned, sum(h for _, h in harms), sum(costs[n] for n in returned)))
            left = {node: None for node in left if node not in best}
        return steps

    def _costs(self) -> dict[ir.Node, float]:
        work = self._quantiser.costs
        sizes = {
            node: sum(v.const_value.size for v in node.inputs if v and v.const_value is not None)
            for node in work
        }
        all_work, all_sizes = sum(work.values()) or 1, sum(sizes.values()) or 1
        return {
            n: work[n] / all_work + _SIZE_COST * sizes[n] / all_sizes + _LAYER_COST for n in work
        }

    def _of_batch(self, rounding: Rounding, values: Values, slopes: Values) -> Iterator[float]:
        for value, grid in rounding.grids.items():
            sources = producer.inputs if (producer := value.producer()) else ()
            is_moved = any(rounding.grids.get(v) is grid for v in sources if v)  # as codes
            x = values[value] if value in slopes and not is_moved else None
            yield 0 if x is None else _moved(slopes[value], _rounded(x, grid) - x)
        for node, weight in rounding.weights.items():
            is_known = node.outputs[0] in slopes and node.outputs[0] in self._quantiser.graph.made
            yield (
                _moved(slopes[node.outputs[0]], self._error(node, weight, values))
                if is_known
                else 0
            )

    def _error(self, node: ir.Node, weight: RoundedWeight, values: Values) -> Tensor:
        graph = self._quantiser.graph
        first, second = (graph.value_of(required_input(node, i), values) for i in (0, 1))
        if node.op_type == "Gather":
            codes, steps = (graph.tensor(x)[second.long()] for x in (weight.codes, weight.steps))
            return codes * steps[..., None].float() - values[node.outputs[0]]
        error = OPS[node.op_type](node, first, graph.tensor(weight.values()) - second)
        if weight.bias is None:
            return error
        change = graph.tensor((weight.bias - Layer(node).bias()).astype(np.float32))
        return error + change.view(-1, *[1] * (second.ndim - 2))


def _rounded(x: Tensor, grid: Grid) -> Tensor:
    if grid.dtype == FP8:
        return (x / grid.step).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * grid.step
    limits = np.iinfo(grid.dtype)
    codes = (x / grid.step).round_().clamp_(limits.min - grid.zero, limits.max - grid.zero)
    return codes.mul_(grid.step)


def _moved(gradient: Tensor, error: Tensor) -> float:
    moves = torch.atleast_2d((gradient * error).nan_to_num(0, 0, 0))
    if moves.ndim > 2:
        moves = moves.sum(1) if moves.ndim == 3 else moves.flatten(2).sum(2)
    return float(moves.square().sum())
