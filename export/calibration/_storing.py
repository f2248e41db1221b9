"""Rounds the weights of large layers that stay in floats, so that the file is small too."""

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ..core._progress import step
from ..load._samples import Samples
from ..passes._simplify import name_nodes
from ..passes.quantise._layers import Layer, has_plain_weights
from ..passes.quantise._storage import store_as_codes
from ._harm import Harm
from ._observe import observe
from ._quantiser import Quantiser
from ._weights import round_layer

_LARGE = 2**14  # values of a weight


def choices_to_store(harm: Harm, quantised: list[ir.Node], room: float) -> list[Sequence[ir.Node]]:
    """All that are large, and then the least harmful for their size, up to so much harm."""
    left = (node for node in harm.layers if node not in quantised and has_plain_weights(node))
    sizes = {node: size for node in left if (size := Layer(node).weight.size) >= _LARGE}
    order = tuple(sorted(sizes, key=lambda node: harm.of_weights[node] / sizes[node]))
    totals = itertools.accumulate(harm.of_weights[node] for node in order)
    fewer = order[: sum(total <= room for total in totals)]
    return [choice for choice in dict.fromkeys([order, fewer]) if choice]


def with_stored(
    quantiser: Quantiser,
    quantised: list[ir.Node],
    choices: list[Sequence[ir.Node]],
    samples: Samples,
) -> Iterator[tuple[Sequence[ir.Node], ir.Model]]:
    """The graph for each choice. Inputs are observed again, as they may no longer be equalised."""
    if not choices:
        return
    model, twins = quantiser.build(quantised)
    layers = {node: Layer(twins[node]) for node in choices[0]}
    inputs = [layer.input for layer in layers.values()]
    seen = observe(model, inputs, samples.split(quantiser.samples)[0])
    with step("Rounding the weights to store"):
        weights = {
            node: round_layer(layer, seen[layer.input], None, quantiser.scheme, "float32")
            for node, layer in layers.items()
        }
    for choice in choices:
        model, twins = quantiser.build(quantised)
        for node in choice:
            store_as_codes(twins[node], weights[node])
        name_nodes(model)
        yield choice, model
