"""Converted layers with behaviour of their own. Each stays an instance of the class that it had."""

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import _torch_private as private
from ._layer import SyncBN
from .fusion._folding import FUSED, UNFUSED
from .fusion._scope import Scope
from .fusion._spellings import module_as_activation
from .stages._activations import IDENTITY, Activation


class _Converted(SyncBN):
    """Its class is made at run time. A pickle names the two from which that is made again."""

    _base: type["_Converted"] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._base or type(self), (1,), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        if self._base is not None:
            super().__setstate__(state)
            return
        vars(self).clear()  # what the constructor has left
        self.__class__ = joined(type(self), state["_origin"])
        self.__setstate__(state)


class SyncBNSubclass(_Converted):
    """Stands below a subclass of torch's layers, where its `super().forward` finds it."""

    _options = ("fix_gamma", "use_global_stats")  # an `activation` would be the subclass's own

    def forward(self, input: Tensor, *, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._forward(input, None, IDENTITY, False, mask)

    def _activation(self) -> Activation:
        return IDENTITY

    def _get_name(self) -> str:
        return f"SyncBN[{(self._origin or type(self)).__name__}]"


class SyncBNAct(_Converted):
    """A converted timm `BatchNormAct2d`, which carries its own dropout and activation."""

    drop: nn.Module
    act: nn.Module
    _fuses_act = False

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        if isinstance(x, torch.fx.Proxy):
            return self.act(self.drop(self._as_function(x, residual, mask)))
        if (
            not torch.compiler.is_compiling()
            and mask is None
            and self.activation is None
            and (fused := self._own_activation())
        ):
            return self._forward(x, residual, fused)
        return self.act(self.drop(self._without_act(x, residual, mask)))

    def _as_function(self, x: Any, residual: Any, mask: Any) -> Any:
        """For torch.fx: the batch norm alone, so that `drop` and `act` keep their own nodes."""
        layer = x.tracer.create_proxy("get_attr", x.tracer.path_of_module(self), (), {})
        return x.tracer.create_proxy("call_method", "_without_act", (layer, x, residual, mask), {})

    def _without_act(self, x: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        return self._forward(x, residual, self._activation(), False, mask)

    def _is_bare(self) -> bool:
        return self.activation is None and self._own_activation() is IDENTITY

    def _own_activation(self) -> Activation | None:
        """What `act(drop(z))` comes to, if that can be fused."""
        drop, act = private.children(self).get("drop"), private.children(self).get("act")
        if (
            not self._fuses_act
            or drop is None
            or act is None
            or private.is_watched(drop, Scope)
            or private.is_watched(act, Scope)
        ):
            return None
        if type(drop) is not nn.Identity and not (type(drop) is nn.Dropout and drop.p == 0):
            return None
        return IDENTITY if type(act) is nn.Identity else module_as_activation(act)

    def _fusion_level(self) -> int:
        return max(self._level, FUSED if self._fuses_act else UNFUSED)

    def _fused_after(self) -> str | None:
        activation = self._own_activation()
        return self._fusion if activation is None or activation.is_identity() else str(activation)

    def _get_name(self) -> str:
        return "SyncBNAct"


_classes: dict[tuple[type, type], type[_Converted]] = {}


def joined(base: type[_Converted], origin: type) -> type[_Converted]:
    """timm's `freeze`, for one, keeps a layer's activation only if it knows the class."""
    bases = (origin, base) if base is SyncBNSubclass else (base, origin)
    if bases not in _classes:
        members = {"_base": base, "__module__": bases[0].__module__}
        _classes[bases] = type(SyncBN.__name__, bases, members)
    return _classes[bases]
