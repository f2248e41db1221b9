"""Which class a batch norm gets, so that it loses nothing."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ...runtime._torch_private import BatchNorm
from .._converted import SyncBNAct, SyncBNSubclass
from .._layer import SyncBN, joined
from ._plain import PlainBatchNorm

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, BatchNorm)
_TIMM_LAYERS = ("BatchNormAct2d", "SyncBatchNormAct")
_HARMLESS = ("__init__", "__dict__", "__weakref__", "_check_input_dim")
_OWN_ARITHMETIC = {"batch_norm", "running_mean", "running_var"}
# What SyncBN needs for itself on a subclass.
_RESERVED = {*dir(SyncBNSubclass), *SyncBNSubclass._options, "sync"} - {
    *dir(nn.SyncBatchNorm),
    "process_group",
    "__annotations__",
}


def sync_class(name: str, layer: nn.Module) -> type[SyncBN]:
    origin: Any = type(layer)
    depth, known = next((i, base) for i, base in enumerate(origin.__mro__) if _is_known(base))
    added = [vars(base) for base in origin.__mro__[:depth]]
    # `class Norm(nn.BatchNorm2d)` with only a constructor of its own loses nothing.
    has_methods = any(_is_method(*item) for members in added for item in members.items())
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        reason = "has not taken its final class. Run one forward pass first"
    elif "forward" in vars(layer) or is_parametrized(layer):
        reason = "has a replaced forward or a parametrisation. Convert before adding that"
    elif not has_methods:
        is_timm = known.__name__ in _TIMM_LAYERS and hasattr(layer, "act")
        return joined(SyncBNAct if is_timm else SyncBN, origin)
    elif known not in _TORCH_LAYERS or not _leaves_batch_norm_to_super(added):
        reason = "computes batch norm itself. Have its forward call super().forward for that"
    elif taken := _RESERVED.intersection(dir(layer)):
        reason = f"has its own {min(taken)}, a name that SyncBN needs. Rename it"
    else:
        return joined(SyncBNSubclass, origin)
    raise TypeError(
        f"cannot convert {name or 'the model'!r}: {origin.__name__} {reason}, or leave it as it "
        f"is with skip=[{name!r}] or skip=[{origin.__name__}]."
    )


def _is_known(base: type) -> bool:
    from_timm = base.__module__.startswith("timm.") and base.__name__ in _TIMM_LAYERS
    return from_timm or base in (*_TORCH_LAYERS, PlainBatchNorm)


def _is_method(key: str, value: Any) -> bool:
    return key not in _HARMLESS and not key.startswith("__annotate") and hasattr(value, "__get__")


def _leaves_batch_norm_to_super(added: list[Any]) -> bool:
    """Whether each forward, or a method that it names, calls the next, and none normalises."""
    for forward in (members["forward"] for members in added if "forward" in members):
        used, waiting = {"forward"}, [forward]
        calls_super = False
        while waiting:
            names = set(_names_in(getattr(inspect.unwrap(waiting.pop()), "__code__", None)))
            calls_super |= {"super", "forward"} <= names
            waiting += [members[key] for members in added for key in names - used if key in members]
            used |= names
        if not calls_super or used & _OWN_ARITHMETIC:
            return False
    return True


def _names_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
