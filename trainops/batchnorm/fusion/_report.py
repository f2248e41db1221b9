"""What fusion made of a model."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..paths._call import UNTRACED
from ..paths._exchange import describe_way
from ..paths._sites import SITES, Site
from ._preview import preview
from ._tracer import TRACER, part_of

_RAN_APART = {
    "conv": "the convolution is folded only in training, in half precision and channels-last, "
    "where that is faster",
}
_NEEDS_KERNELS = "the kernels take {} only in training on a GPU, with NCCL or no group"


class LayerReport(NamedTuple):
    fused: str  # what ran in its kernels, as in "add+relu"
    reason: str  # why no more did, with the user's line where there is one


@dataclass(frozen=True)
class FusionReport:
    """`layers` tells of each layer's last call, and `breaks` why a forward is not one graph.

    `replays` has a line for each piece of a captured module's graphs, and `exchanges` one for each
    group that shares statistics.
    """

    layers: dict[str, LayerReport]
    breaks: dict[str, str]
    replays: dict[str, list[str]]
    exchanges: list[str]

    def __str__(self) -> str:
        count = sum(bool(layer.fused) for layer in self.layers.values())
        width = max(map(len, [*self.layers, *self.breaks, *self.replays, "the model"]))
        lines = [f"{count} of {len(self.layers)} layers ran fused."]
        for name, (fused, reason) in self.layers.items():
            text = "; ".join(filter(None, [fused or "unfused", reason]))
            lines.append(f"  {name or 'the model':{width}}  {text}")
        if self.breaks:
            lines.append("These are not one graph, so their parts are traced one by one:")
        lines += [f"  {name or 'the model':{width}}  {why}" for name, why in self.breaks.items()]
        if self.replays:
            lines.append("Captured:")
        for name, pieces in self.replays.items():
            lines += [f"  {name or 'the model':{width}}  {piece}" for piece in pieces]
        return "\n".join([*lines, *self.exchanges])


def fusion_report(model: nn.Module) -> FusionReport:
    """What ran fused and replayed in the last call, and why the rest did not. Print it."""
    modules = dict(model.named_modules())
    parts = {name: part for name, m in modules.items() if (part := part_of(m))}
    tracers = {name: part.tracer for name, part in parts.items() if part.tracer}
    tracers |= {name: vars(m)[TRACER] for name, m in modules.items() if TRACER in vars(m)}
    breaks = {name: next(iter(t.failures.values())) for name, t in tracers.items() if t.failures}
    obstacles = breaks | {name: t.bypass for name, t in tracers.items() if t.bypass}
    layers = {}
    for name, (layer, site) in _sites(model).items():
        around = [
            why for path, why in obstacles.items() if f"{name}.".startswith(f"{path}.".lstrip("."))
        ]
        untraced = around[-1] if around else "it was called outside a fused module's forward"
        layers[name] = _layer_report(site, untraced if layer._level else "convert with fuse=True")
    replays = {name: lines for name, part in parts.items() if (lines := part.describe())}
    groups = dict.fromkeys(site.group for _, site in _sites(model).values())
    return FusionReport(layers, breaks, replays, [describe_way(g) for g in groups if g is not None])


def _layer_report(site: Site, untraced: str) -> LayerReport:
    if site.last is None or site.last == UNTRACED:
        return LayerReport("", "it has not run" if site.last is None else untraced)
    pattern, reason, apart, readers = site.last
    left = [part for part in apart.split("+") if part]
    parts = [part for part in pattern.split("+") if part not in left]
    reasons = [_RAN_APART.get(part, _NEEDS_KERNELS.format(part)) for part in left]
    fused = "+".join(parts).removeprefix("bn").lstrip("+")
    if readers:
        fused, reason = f"{fused or 'bn'}, inside {readers}", ""
    return LayerReport(fused, "; ".join(filter(None, [*reasons, reason])))


def fused_layers(model: nn.Module) -> dict[str, str]:
    """What `fuse=True` found, by layer name: {"bn1": "relu+max_pool", "bn2": "add+relu", ...}.

    For layers that have not run, it traces the model on an input of a likely shape.
    """
    preview(model)
    outcomes = {name: site.traced for name, (_, site) in _sites(model).items()}
    return {name: each.pattern for name, each in outcomes.items() if each and each.pattern}


def folded_layers(model: nn.Module) -> list[str]:
    """The layers that were folded into their convolution in the last training call."""
    outcomes = {name: site.trained for name, (_, site) in _sites(model).items()}
    return [
        name
        for name, each in outcomes.items()
        if "conv" in each.pattern and "conv" not in each.apart
    ]


def _sites(model: nn.Module) -> dict[str, tuple[nn.Module, Site]]:
    return {name: (m, SITES[m]) for name, m in model.named_modules() if m in SITES}
