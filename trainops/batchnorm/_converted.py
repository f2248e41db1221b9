"""Converted layers with behaviour of their own."""

from typing import Any

from torch import Tensor, nn

from ._layer import SyncBN
from .fusion._tracer import TRACER, Tracer


class SyncBNSubclass(SyncBN):
    """Stands below a subclass of torch's layers, where its `super().forward` finds it."""

    _options = ("fix_gamma", "use_global_stats")  # an `activation` would be the subclass's own
    _stands_below = True

    def forward(self, input: Tensor, *, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._normalise(input, None, mask)

    def _get_name(self) -> str:
        return f"SyncBN[{(self._origin or type(self)).__name__}]"


class SyncBNAct(SyncBN):
    """A converted timm `BatchNormAct2d`, which carries its own dropout and activation."""

    drop: nn.Module
    act: nn.Module

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        return self.act(self.drop(self._normalise(x, residual, mask)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).get("_level"):  # earlier releases had no tracers
            vars(self).setdefault(TRACER, Tracer())
