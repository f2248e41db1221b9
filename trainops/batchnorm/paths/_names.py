"""Names for layers that are the same on all ranks, whoever calls them.

A layer's model is the smallest module that holds it with as many trained layers as any does. So a
wrapper, or a frozen copy beside it, changes no name. Models that are alike get numbers.
"""

import gc
from collections import defaultdict
from typing import Any

from torch import nn

from ...runtime import _torch_private as private
from ...runtime._instances import instances_of
from ._sites import SITES

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

# The `_number` of each named model's first layer. Its copies, maybe on one rank, have it too.
_named: set[int] = set()


def _is_layer(module: nn.Module) -> bool:
    return "_number" in vars(module) and module in SITES  # a reverted one has no number


def _unnamed() -> set[Any]:
    sites = list(SITES.items())
    return {m for m, site in sites if site.label is None and _is_layer(m) and m.training}


def name_layers(wanted: Any) -> dict[Any, str]:
    """For `wanted`, and for all other training layers that have no name."""
    if _unnamed() - {wanted}:
        gc.collect()  # which the ranks would else do at different times
    layers = {wanted, *_unnamed()}
    places: dict[Any, tuple[Any, ...]] = {}
    alike: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for holder in _holders(layers):
        held = {m: _plain(path) for path, m in holder.named_modules() if _is_layer(m)}
        trained = sum(any(p.requires_grad for p in m.parameters(False)) for m in held if m.training)
        kind, number = tuple(held.values()), min(layer._number for layer in held)
        for layer in held.keys() & layers:
            place = -trained, len(held[layer]), held[layer], kind, number
            places[layer] = min(places.get(layer, place), place)
    for *_, kind, number in places.values():
        alike[kind].add(number)
    names = {}
    for layer, (*_, name, kind, number) in places.items():
        older = sum(other < number for other in alike[kind] - _named)
        model = f" of model {older + 1}" * bool(older)
        names[layer] = f"{name}{model}" if name else f"number {older + 1}"
    _named.update(*alike.values())
    return names


def _holders(layers: set[Any]) -> set[nn.Module]:
    """The layers, and every live module that has one of them inside."""
    parents = defaultdict(list)
    for module in instances_of(nn.Module):
        for child in vars(module).get(private.CHILDREN, {}).values():
            parents[id(child)].append(module)
    found, waiting = {id(layer): layer for layer in layers}, list(layers)
    while waiting:
        for parent in parents[id(waiting.pop())]:
            if id(parent) not in found:
                found[id(parent)] = parent
                waiting.append(parent)
    return set(found.values())


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)
