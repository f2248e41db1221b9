"""Makes one call of a layer and the listed steps that follow it."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ..paths import _choice
from ..stages._activations import IDENTITY, Activation
from ._after import Normalised
from ._permits import Place, call_with_permit
from ._placeholder import Placeholder
from ._run import joined_call, run_fused
from ._spellings import ADDS, ADDS_IN_PLACE, RESIDUAL, as_activation, is_identity
from ._straight import Listing, Step, Value
from ._usual import run_usual


class _Whole(NamedTuple):
    """`activation(layer(x) + residual)`, and the steps that it stands for."""

    layer: Any
    place: Place
    activation: Activation
    add: Callable[[Any, Any], Any] | None
    activate: Callable[[Any], Any] | None

    def run(self, made: list[Any], x: Any, residual: Any = None) -> Any:
        layer, activation = self.layer, self.activation
        if type(x) is Tensor and layer._is_bare() and _fits(x, residual, activation.slopes):
            y = run_usual(layer, x, residual, activation, False)
            return run_fused(layer, x, residual, activation, False) if y is None else y
        return self._run_general(made, x, residual)

    def run_after_layer(self, made: list[Any], x: Any, residual: Any = None) -> Any:
        """For a residual that is the output of an earlier layer."""
        y = None
        if type(x) is Tensor and type(residual) is Placeholder and self.layer._is_bare():
            y = run_usual(self.layer, x, residual, self.activation, False)
        return self._run_general(made, x, residual) if y is None else y

    def _run_general(self, made: list[Any], x: Any, residual: Any) -> Any:
        layer, place, activation, add, activate = self
        can_join = type(x) is Placeholder and activation.slopes is None and layer._is_bare()
        if can_join and (call := joined_call(layer, x._work, IDENTITY)):
            work = Normalised(place.permit(made), _choice.begin(call))
            if total := work if add is None else work.adding(residual):
                return total.finish(activation)
            y = Placeholder.of(work)
        else:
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


class Merger:
    """Rewrites a listing's steps. `made` stands for the list of a call's placeholders."""

    def __init__(
        self, listing: Listing, output: Value, places: dict[nn.Module, Place], made: Value
    ) -> None:
        self._listing, self._places, self._made = listing, places, made
        values = [arg for step in listing.steps for arg in step.args if type(arg) is Value]
        self._uses = Counter([*values, output])
        self._position = {step.result: index for index, step in enumerate(listing.steps)}

    def steps(self) -> Iterator[Step]:
        index = 0
        while index < len(self._listing.steps):
            yield (step := self._rewritten(self._listing.steps[index]))
            index = self._position[step.result] + 1

    def _rewritten(self, step: Step) -> Step:
        module = step.function
        if not isinstance(module, nn.Module):
            return step
        if module not in self._places or len(step.args) != 1 or step.kwargs:
            is_bare = module in self._listing.facts.modules and not private.hooks_of(module)
            return step._replace(function=module.forward) if is_bare else step
        permitted = partial(call_with_permit, module, self._places[module])
        return self._whole(step) or Step(permitted, (self._made, *step.args), {}, step.result)

    def _whole(self, start: Step) -> Step | None:
        """If all that conversion saw after the layer follows at once."""
        layer: Any = start.function
        expected, chain = getattr(layer, "_fusion", None), self._chain(start.result)
        names, residual, add, last, run = [], [], None, start.result, _Whole.run
        if chain and _is_add(chain[0][0]):
            (step, own), *chain = chain
            add, names, last = step.function, ["add"], step.result
            residual = [arg for arg in step.args if arg is not own]
            if expected == RESIDUAL:
                expected, run = self._expected_of(residual[0]), _Whole.run_after_layer
            elif step.args[0] is not own and add in ADDS_IN_PLACE:  # others may hold that tensor
                return None
            add = add if step.args[0] is own else partial(_call_reflected, add)
        activation, activate = IDENTITY, None
        if chain and (found := self._activation(*chain[0])):
            (activation, activate), last = found, chain[0][0].result
            names.append(str(activation))
        if not names or "+".join(names) != expected:
            return None
        whole = _Whole(layer, self._places[layer], activation, add, activate)
        return Step(MethodType(run, whole), (self._made, *start.args, *residual), {}, last)

    def _chain(self, value: Value) -> list[tuple[Step, Value]]:
        """The next steps with their inputs, while each is the only use of the one before."""
        chain = []
        for step in self._listing.steps[self._position[value] + 1 :]:
            if self._uses[value] != 1 or not any(arg is value for arg in step.args):
                break
            has_tensors = Value in map(type, options := step.args[1:])
            if has_tensors or not is_identity(step.function, options, step.kwargs):
                chain.append((step, value))
            value = step.result
        return chain

    def _expected_of(self, value: Value) -> str | None:
        """What conversion saw after the layer that makes `value`, if that has one use."""
        if self._uses[value] != 1 or value not in self._position:
            return None
        return getattr(self._listing.steps[self._position[value]].function, "_fusion", None)

    def _activation(self, step: Step, own: Value) -> tuple[Activation, Callable[..., Any]] | None:
        parameters = self._listing.parameters
        options = [parameters.get(o, o) if type(o) is Value else o for o in step.args[1:]]
        if step.args[0] is not own or Value in map(type, options):
            return None
        found = as_activation(step.function, options, step.kwargs)
        return found and (found[0], partial(_call_on, step.function, options, step.kwargs))


def _is_add(step: Step) -> bool:
    is_plain = not step.kwargs and [*map(type, step.args)] == [Value, Value]
    return is_plain and step.function in ADDS | ADDS_IN_PLACE


def _call_reflected(function: Callable[[Any, Any], Any], own: Any, other: Any) -> Any:
    return function(other, own)


def _call_on(function: Callable[..., Any], options: list[Any], named: Any, x: Any) -> Any:
    return function(x, *options, **named)
