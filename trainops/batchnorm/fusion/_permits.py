"""Which modules may put their work off just now, on this thread."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...runtime import _torch_private as private
from ...runtime._torch_private import autograd_context, pytree
from ._placeholder import Permit, Placeholder, materialise


class Place(NamedTuple):
    path: tuple[str, ...]  # in the module that holds the pattern
    owner: str  # that one's class
    # What a convolution's only hook would make of its input, given a permit.
    tap: Callable[[Any, Tensor, Permit], Tensor] | None

    def permit(self, made: list[Any]) -> Permit:
        return Permit(self.path, self.owner, autograd_context(), made)


class _Running(threading.local):
    """By a module's id: its permit, and for a scope's module what it has given out."""

    def __init__(self) -> None:
        self.permits: dict[int, Permit] = {}
        self.given: dict[int, tuple[list[int], list[Any]]] = {}


running = _Running()


def permit_for(module: nn.Module, x: Any) -> Permit | None:
    permit = running.permits.get(id(module))
    # An inference tensor does not count its changes, so none could be noticed.
    if permit is None or type(x) is not Tensor or x.is_inference() or private.is_transformed():
        return None
    return permit if permit.context == autograd_context() else None


def call_with_permit(module: nn.Module, place: Place, made: list[Any], x: Any) -> Any:
    permit, permits = place.permit(made), running.permits
    if place.tap and type(x) is Tensor and not x.is_inference():
        return module.forward(place.tap(module, x, permit))
    permits[id(module)] = permit
    try:
        return module(x)
    finally:
        permits.pop(id(module), None)


def settle(made: list["weakref.ref[Placeholder]"], output: Any) -> Any:
    """Gives every placeholder that is still there its value, and returns `output` without them."""
    alive = [placeholder for reference in made if (placeholder := reference()) is not None]
    if not alive:
        return output
    values = {id(placeholder): materialise(placeholder) for placeholder in alive}
    if not any(id(leaf) in values for leaf in pytree.tree_leaves(output)):
        return output
    return pytree.tree_map(lambda leaf: values.get(id(leaf), leaf), output)
