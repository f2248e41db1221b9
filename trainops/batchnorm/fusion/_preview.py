"""What would fuse in layers that have not run, from a trace on an input of a likely shape."""

import itertools
from collections.abc import Iterator
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...runtime import _torch_private as private
from ..paths._call import Outcome
from ..paths._sites import SITES, Site, site_of
from ._tracer import TRACER, first_graph, without_loop
from .rules._rewrite import find_matches, prepare

_MOST_GUESSES = 4
_SIDES = {0: (), 1: (256,), 2: (64, 64), 3: (16, 32, 32)}


def preview(module: nn.Module) -> None:
    """Fills in `traced` for the layers inside that have none. No value of the model changes."""
    unknown = {site for m in module.modules() if (site := SITES.get(m)) and site.traced is None}
    # Dynamo would initialise a lazy module.
    is_lazy = any(isinstance(m, nn.modules.lazy.LazyModuleMixin) for m in module.modules())
    if unknown and TRACER in vars(module) and not is_lazy:
        found: dict[Site, Outcome] = {}
        for args in itertools.islice(_guesses(module), _MOST_GUESSES):
            if _trace(module, args, found):
                break
        for site in unknown & found.keys():
            site.traced = found[site]
    for child in module.children() if unknown else ():
        preview(child)


def _trace(module: nn.Module, args: list[Tensor], found: dict[Site, Outcome]) -> bool:
    """Keeps each layer's longest pattern. True if the graph was whole."""
    whole = []

    def see(traced: fx.GraphModule, inputs: list[Any]) -> None:
        whole.append(not getattr(traced.compile_subgraph_reason, "graph_break", True))
        keys = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        prepare(traced.graph)
        for own in find_matches(traced.graph):
            outcome, site = own.final_call().outcome, site_of(keys.get(own.call.key))
            is_cut = not (whole[0] or outcome.pattern)  # a part may yet show more
            if (
                site
                and not is_cut
                and len(outcome.pattern) >= len(found.get(site, outcome).pattern)
            ):
                found[site] = outcome

    forward = getattr(module.forward, "uncaptured", module.forward)
    with torch.inference_mode(False), torch.enable_grad():
        first_graph(without_loop(module, forward), args, see)
    return any(whole)


def _guesses(module: nn.Module) -> Iterator[list[Tensor]]:
    """The input may be that of any of its parts, and any other argument a residual."""
    layers = [m for m in module.modules() if isinstance(m, private.BatchNorm)]
    like = next(
        (t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()), None
    )
    options: Any = {} if like is None else {"dtype": like.dtype, "device": like.device}
    needed = [
        each
        for each in signature(module.forward).parameters.values()
        if each.default is Parameter.empty and each.kind <= Parameter.POSITIONAL_OR_KEYWORD
    ]
    for channels, sides in dict.fromkeys(filter(None, map(_input_of, module.modules()))):
        for others in dict.fromkeys([channels, layers[-1].num_features][: max(len(needed), 1)]):
            widths = channels, *[others] * (len(needed) - 1)
            yield [torch.empty(2, width, *_SIDES[sides], **options) for width in widths]


def _input_of(part: Any) -> tuple[int, int] | None:
    """Its channels, and the number of dimensions after them."""
    if isinstance(part, nn.Linear):
        return part.in_features, 0
    if isinstance(part, private.BatchNorm):
        sides = (
            3 if isinstance(part, nn.BatchNorm3d) else 1 if isinstance(part, nn.BatchNorm1d) else 2
        )
        return part.num_features, sides
    is_convolution = hasattr(part, "in_channels") and hasattr(part, "output_padding")
    return (part.in_channels, len(part.kernel_size)) if is_convolution else None
