"""How much a graph's outputs depend on each value inside it.

With g the gradient of a random projection of the outputs, an error e moves them by g . e. The
projection is scaled so that the square of this is, on average, the share of their variance lost.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

from ..load._samples import Samples
from ._torch_graph import TorchGraph, Values
from ._variance import Variance

_MOST_OF_MEDIAN = 4


def gradients(
    graph: TorchGraph, samples: Samples, wanted: list[ir.Value]
) -> Iterator[tuple[Values, Values]]:
    """For each batch, all values, and the gradients of those `wanted` that have one."""
    batches, results = graph.given_for(samples), defaultdict(list)
    with torch.no_grad():
        for given in batches:
            graph.run(graph.nodes, values := dict(given))
            for end in graph.ends:
                results[end].append(values[end].cpu().numpy())
    variances = {end: Variance(found) for end, found in results.items()}
    random = np.random.default_rng(0)
    for index, given in enumerate(batches):
        seeds = []
        for end, variance in variances.items():
            scale = np.sqrt(variance.importance(results[end][index]))
            signs = random.choice(np.array([-1, 1], np.float32), np.shape(scale))
            seeds.append(graph.tensor(np.asarray(scale * signs, np.float32)))
        yield _backward(graph, given, seeds, wanted)


@torch.enable_grad()
def _backward(
    graph: TorchGraph, given: Values, seeds: list[torch.Tensor], wanted: list[ir.Value]
) -> tuple[Values, Values]:
    values = {v: x.detach().requires_grad_(x.is_floating_point()) for v, x in given.items()}
    for node in graph.nodes:
        graph.run([node], values)
        for value in node.outputs:
            values[value].requires_grad_()  # a table's rows have no input that does
    known = [value for value in dict.fromkeys(wanted) if value in values]
    ends, inner = ([values[value] for value in part] for part in (graph.ends, known))
    found = torch.autograd.grad(ends, inner, seeds, allow_unused=True) if inner else ()
    pairs = zip(known, found, strict=True)
    return (
        {value: x.detach() for value, x in values.items()},
        {value: g.nan_to_num(0, 0, 0) for value, g in pairs if g is not None},
    )


def sensitivities(
    graph: TorchGraph, samples: Samples, wanted: Sequence[tuple[ir.Value, int, int]]
) -> list[np.ndarray]:
    """For each value, axis and size of that axis, the share that is lost to noise of variance 1.

    Zeros take no noise. A channel that these few samples left idle counts as a tenth of the mean.
    """
    found: list[list[np.ndarray]] = [[np.zeros(channels)] for _, _, channels in wanted]
    for values, slopes in gradients(graph, samples, [value for value, _, _ in wanted]):
        for rows, (value, axis, channels) in zip(found, wanted, strict=True):
            if value in slopes and slopes[value].numel():
                squares = torch.atleast_2d((slopes[value] * (values[value] != 0)).square_())
                axes = [n for n in range(squares.ndim) if n != axis % squares.ndim or channels == 1]
                rows.append(squares.sum(axes).double().cpu().numpy().reshape(channels))
    totals = (tempered(np.stack(rows[1:] or rows)) for rows in found)
    return [np.where(total > 0, total, total.mean() / 10) for total in totals]


def tempered(batches: np.ndarray) -> np.ndarray:
    """The sum of the rows, of which none counts for much more than the median one.

    Near a tie, a sample's gradient is huge, while its outputs can only move so far.
    """
    totals = batches.sum(1)
    most = _MOST_OF_MEDIAN * np.median(totals[totals > 0]) if totals.any() else 1
    return most / np.maximum(totals, most) @ batches
