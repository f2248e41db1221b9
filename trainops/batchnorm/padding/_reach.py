"""What a layer holds so that it finds the mask of the blocks that it is in."""

import itertools
from typing import Any

from torch import Tensor

from . import _blocks
from ._mask import Mask

_numbers = itertools.count(1)


class Reach:
    """A copy or a pickle belongs to another model, and so is in no block."""

    scopes: tuple[str, ...] = ()  # of the models around the layer that `masked` has been given
    histories: tuple[_blocks.History, ...] = ()  # of the same models
    number = 0
    name = ""  # for errors

    def mask(self) -> Mask | None:
        if not self.scopes:
            return None
        for block in _blocks.current:
            if block.scope in self.scopes:
                if block.is_forgotten:
                    raise RuntimeError(
                        f"a checkpoint is running {self.name!r} again, but so many masked blocks "
                        "have followed its forward that its mask is no longer kept. Call backward "
                        f"within {_blocks.FEWEST_KEPT} blocks of the forward."
                    )
                return block.mask
        return None

    def mask_for(self, x: Tensor) -> Tensor | None:
        """As SyncBN takes it."""
        if (mask := self.mask()) is None:
            return None
        if (fit := mask.fit(x, self.name)) is not None:
            return mask.on(x, fit).expand(x.shape[0], *x.shape[2:]).contiguous()
        if (samples := mask.of_samples(x)) is None:
            raise ValueError(mask.misfit(x, self.name))
        return samples

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in vars(Reach)}


def join(layers: dict[str, Reach]) -> _blocks.History:
    """From now on the blocks of the result reach these layers."""
    for each in layers.values():
        each.number = each.number or next(_numbers)
    history = _blocks.history_of(tuple(each.number for each in layers.values()))
    for name, each in layers.items():
        if history not in each.histories:
            each.scopes, each.histories = (*each.scopes, history.scope), (*each.histories, history)
            each.name = max(each.name, name, key=len)
    return history
