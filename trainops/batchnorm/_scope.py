"""Released pickles name this module. Their fused modules held a scope, and its methods as hooks."""

from typing import Any

from torch import nn

from ..runtime import _torch_private as private
from ._layer import SyncBN
from ._patches import route_fused_calls, upgrade_stored_modules
from .fusion._folding import FUSED
from .fusion._tracer import TRACER, Tracer


class Scope:
    def __setstate__(self, state: Any) -> None:
        route_fused_calls()
        upgrade_stored_modules(_upgrade)

    def enter(self, *_: Any) -> None:
        """Looked up by the pickle, and removed before anything can call it."""

    leave = tap_input = tap_output = enter


def _upgrade(module: nn.Module) -> None:
    private.remove_hooks_of(module, Scope)
    had_scope = vars(module).pop("_trainops_fusion", None) is not None
    if had_scope or any(TRACER in vars(part) for part in module.children()):
        vars(module).setdefault(TRACER, Tracer())
        for layer in module.modules():  # only those with a pattern were marked
            if isinstance(layer, SyncBN):
                layer._level = layer._level or FUSED
