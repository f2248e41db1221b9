"""What is known of each layer, found by its key: a tensor that it passes with every call.

To a tracer the key is one more input. A constant in its place would make each block of a model,
and each copy of it, compile anew.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ._call import UNTRACED, Call, Outcome


class Site:
    label: Any = None  # see _labels.py
    last: Outcome | None = None  # of its last call
    traced: Outcome | None = None  # of its last call in a graph, or of a preview
    trained: Outcome = UNTRACED  # of its last call with the batch's statistics
    group: str | None = None  # over which that call exchanged

    def __init__(self, layer: Any) -> None:
        self.layer = weakref.ref(layer)

    def forget_outcomes(self) -> None:
        self.last, self.traced, self.trained = None, None, UNTRACED


SITES: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
_by_key: dict[int, Site] = {}


def make_key(layer: Any, device: torch.device) -> Tensor:
    """It is on the layer's device, since a CUDA graph takes no input from the CPU."""
    key = torch.empty(1, dtype=torch.uint8, device="cpu" if device.type == "meta" else device)
    _by_key[id(key)] = SITES.setdefault(layer, Site(layer))
    weakref.finalize(key, _by_key.pop, id(key))
    return key


def site_of(key: Tensor | None) -> Site | None:
    return _by_key.get(id(key))


def note_outcome(call: Call) -> None:
    if (site := _by_key.get(id(call.key))) is not None:
        site.last = outcome = call.outcome
        if outcome.pattern or outcome.reason:
            site.traced = outcome
        if call.batch_statistics:
            site.trained, site.group = outcome, call.group
