"""How much a graph's outputs depend on each value inside it.

With g the gradient of a random projection of the outputs, an error e moves them by g . e. The
projection is scaled so that the square of this is, on average, the share of their variance lost.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch

from ..load._samples import Samples
from ._torch_graph import TorchGraph, Values
from ._variance import Variance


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
            signs = random.choice(np.float32([-1, 1]), np.shape(scale))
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
    graph: TorchGraph, samples: Samples, wanted: list[ir.Value]
) -> dict[ir.Value, float]:
    """The share that is lost to noise of variance 1 in each value. Zeros take no noise."""
    found: dict[ir.Value, float] = defaultdict(float)
    for values, slopes in gradients(graph, samples, wanted):
        for value, slope in slopes.items():
            found[value] += float((slope * (values[value] != 0)).square().sum())
    return dict(found)
