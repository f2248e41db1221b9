"""Runs the listed calls of a straight forward, with a layer and what follows it as one call.

That spares the host the hooks and placeholders. What cannot be one call, such as a sum with a
shortcut that runs after the layer, still goes through placeholders.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ._merging import Merger
from ._permits import Place, settle
from ._squeeze_excite import with_kernels
from ._straight import Listing, Value


class Plan:
    def __init__(self, listing: Listing, output: Value, places: dict[nn.Module, Place]) -> None:
        """The modules in `places` may put their work off."""
        self._facts = listing.facts if listing.has_other_code else None
        made = Value(listing)
        listing.steps = with_kernels(listing.steps)
        steps = list(Merger(listing, output, places, made).steps())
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
