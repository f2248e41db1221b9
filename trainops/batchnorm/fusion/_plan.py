"""Runs the listed calls of a straight forward, with a layer and what follows it as one call.

That spares the host the hooks and placeholders. What cannot be one call, such as a sum with a
shortcut that runs after the layer, still goes through placeholders.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ..stages._activations import IDENTITY, Activation
from ._permits import Place, call_with_permit, settle
from ._run import run_fused
from ._spellings import ADDS, ADDS_IN_PLACE, as_activation, is_identity
from ._straight import Listing, Step, Value
from ._usual import run_usual


class Plan:
    def __init__(self, listing: Listing, output: Value, places: dict[nn.Module, Place]) -> None:
        """The modules in `places` may put their work off."""
        self._facts = listing.facts if listing.has_other_code else None
        made = Value(listing)
        steps = _merged(listing, output, places, made)
        slots = {listing.input: 0, made: 1}
        self._constants: list[Any] = []  # and None where results will be

        def slot(value: Any) -> int:
            if type(value) is not Value:
                self._constants.append(value)
                return len(self._constants) + 1
            if value not in slots:
                slots[value] = slot(listing.parameters.get(value))
            return slots[value]

        self._program: list[tuple[Callable[..., Any], list[int], int, set[int]]] = []
        self._output = slot(output)
        needed = {self._output}
        for function, args, kwargs, result in reversed(steps):
            sources, target = [*map(slot, args)], slot(result)
            dead = {*sources, target} - needed  # so that tensors go as early as in the forward
            needed |= dead
            function = partial(function, **kwargs) if kwargs else function
            self._program.insert(0, (function, sources, target, dead))

    def __call__(self, x: Tensor) -> Any:
        made: list[Any] = []
        values = [x, made, *self._constants]
        read = values.__getitem__
        for function, sources, target, dead in self._program:
            values[target] = function(*map(read, sources))
            for index in dead:
                values[index] = None
        if self._facts is not None and not self._facts.hold():
            raise RuntimeError(
                "a part of a fused block changed the block's modules, hooks or settings while the "
                "block was running. Change them between calls, or convert with fuse=False."
            )
        return settle(made, values[self._output]) if made else values[self._output]


class _Whole(NamedTuple):
    """`activation(layer(x) + residual)`, and the steps that it stands for."""

    layer: Any
    place: Place
    activation: Activation
    add: Callable[[Any, Any], Any] | None
    activate: Callable[[Any], Any] | None

    def run(self, made: list[Any], x: Any, residual: Any = None) -> Any:
        layer, place, activation, add, activate = self
        if type(x) is Tensor and layer._is_bare() and _fits(x, residual, activation.slopes):
            y = run_usual(layer, x, residual, activation, False)
            return run_fused(layer, x, residual, activation, False) if y is None else y
        y = call_with_permit(layer, place, made, x)
        y = y if add is None else add(y, residual)
        return y if activate is None else activate(y)


def _fits(x: Tensor, residual: Any, slopes: Tensor | None) -> bool:
    if residual is None and slopes is None:
        return True
    # Otherwise their gradients would cause an exchange that an unfused rank does not make.
    if not x.requires_grad and torch.is_grad_enabled():
        return False
    if slopes is not None and (
        slopes.device != x.device or slopes.shape not in ((1,), x.shape[1:2])
    ):
        return False
    return residual is None or (
        type(residual) is Tensor
        and (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
        and not residual.is_sparse
    )


def _merged(
    listing: Listing, output: Value, places: dict[nn.Module, Place], made: Value
) -> list[Step]:
    steps, merged = listing.steps, []
    uses = Counter(arg for step in steps for arg in step.args if type(arg) is Value)
    uses[output] += 1
    index = 0
    while index < len(steps):
        step, index = steps[index], index + 1
        module: Any = step.function
        if not isinstance(module, nn.Module):
            merged.append(step)
        elif module not in places or len(step.args) != 1 or step.kwargs:
            is_bare = module in listing.facts.modules and not private.has_hooks(module)
            merged.append(step._replace(function=module.forward) if is_bare else step)
        elif found := _whole(step, _chain(steps[index:], step.result, uses), places, listing):
            whole, residual, last = found
            merged.append(Step(whole.run, (made, *step.args, *residual), {}, last))
            index = 1 + [id(each.result) for each in steps].index(id(last))
        else:
            permitted = partial(call_with_permit, module, places[module])
            merged.append(Step(permitted, (made, *step.args), {}, step.result))
    return merged


def _chain(steps: Sequence[Step], value: Value, uses: Counter[Value]) -> list[tuple[Step, Value]]:
    """Each step, with its input, for as long as it is the only use of the one before."""
    chain = []
    for step in steps:
        if uses[value] != 1 or not any(arg is value for arg in step.args):
            break
        has_tensors = Value in map(type, options := step.args[1:])
        if has_tensors or not is_identity(step.function, options, step.kwargs):
            chain.append((step, value))
        value = step.result
    return chain


def _whole(
    start: Step, chain: list[tuple[Step, Value]], places: dict[nn.Module, Place], listing: Listing
) -> tuple[_Whole, tuple[Value, ...], Value] | None:
    """If all that conversion saw after the layer follows at once: with its residual and result."""
    layer: Any = start.function
    names, residual, add, activation, activate, last = [], (), None, IDENTITY, None, start.result
    if chain and (add := _as_add(*chain[0])):
        (step, own), *chain = chain
        names, residual, last = ["add"], tuple(a for a in step.args if a is not own), step.result
    if chain and chain[0][0].args[0] is chain[0][1]:
        function, (_, *options), named, result = chain[0][0]
        options = [listing.parameters.get(o, o) if type(o) is Value else o for o in options]
        is_known = not any(type(option) is Value for option in options)
        if is_known and (found := as_activation(function, options, named)):
            activation, last = found[0], result
            activate = partial(_call_on, function, options, named)
            names.append(str(activation))
    if not names or "+".join(names) != getattr(layer, "_fusion", None):
        return None
    return _Whole(layer, places[layer], activation, add, activate), residual, last


def _as_add(step: Step, own: Value) -> Callable[[Any, Any], Any] | None:
    """The step as a function of `own` and the other tensor."""
    function = step.function
    if step.kwargs or [*map(type, step.args)] != [Value, Value]:
        return None
    if step.args[0] is own:
        return function if function in ADDS or function in ADDS_IN_PLACE else None
    return (lambda y, other: function(other, y)) if function in ADDS else None


def _call_on(function: Callable[..., Any], options: list[Any], named: Any, x: Any) -> Any:
    return function(x, *options, **named)
