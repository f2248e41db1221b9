"""Conversion between torch's batch norm layers and SyncBN.

Layers change class in place. So parameters, buffers, hooks, mode and every reference to a layer
stay as they are.
"""

from typing import Literal, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ...runtime._groups import GroupHandle, resolve
from ...runtime._torch_private import BatchNorm
from .._layer import SyncBN, SyncBNAct
from ..fusion._folding import ALWAYS_FOLDED, FOLDED_WHERE_FASTER, FUSED
from ..fusion._scope import SCOPE, Scope
from ._patterns import mark_fusions
from ._plain import PlainBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_TIMM_LAYERS = ("BatchNormAct2d", "SyncBatchNormAct")
_NORM_AFTER: dict[type, type[nn.Module]] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_LEVELS = {False: FUSED, True: FOLDED_WHERE_FASTER, "always": ALWAYS_FOLDED}
_OPTIONS = ("activation", "negative_slope", "fix_gamma", "use_global_stats")


def convert_sync_batchnorm(
    model: Model,
    process_group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    fold: bool | Literal["always"] = True,
) -> Model:
    """Turns every batch norm in `model` into a SyncBN, in place, and returns the model.

    Args:
        process_group: The ranks to synchronise. With None, a layer that has a group keeps it.
        fuse: Also runs the activations, residual additions and max pools that follow a layer in
            its kernels. `fused_layers` tells which.
        fold: With `fuse`, also folds a layer into the 1x1 convolution before it, where that is
            faster: `folded_layers` tells which. False never does; "always" does wherever it can.

    Raises:
        TypeError: For a subclass whose own behaviour would be lost. The model is then unchanged.
    """
    resolve(process_group)
    if fold not in _LEVELS:
        raise ValueError(f"fold must be True, False or 'always', not {fold!r}.")
    classes = {
        layer: _sync_class(name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and not isinstance(layer, SyncBN)
    }
    for layer, sync_class in classes.items():
        origin, group = type(layer), vars(layer).pop("process_group", None)
        layer.__class__ = sync_class
        assert isinstance(layer, SyncBN)
        options = {name: getattr(layer, name) for name in _OPTIONS if origin is PlainBatchNorm}
        layer._configure(group, **options)
        layer._origin = origin
    if process_group is not None:
        for module in model.modules():
            if isinstance(module, SyncBN):
                module._group = GroupHandle(process_group)
    if fuse:
        _unfuse(model)
        mark_fusions(model, _LEVELS[fold])
    return model


def revert_sync_batchnorm(model: Model) -> Model:
    """Undoes conversion and fusion, in place, and returns the model.

    A converted layer gets its class back. One that was built as a SyncBN becomes a batch norm made
    of torch's own ops, which keeps its activation and residual.
    """
    _unfuse(model)
    simple = _layers_after_convolutions(model)
    for layer in model.modules():
        if not isinstance(layer, SyncBN):
            continue
        state = vars(layer)
        group, origin = state.pop("_group"), state.pop("_origin", None) or simple.get(layer)
        del state["sync"], state["_number"]
        if layer.fix_gamma and layer.weight is not None:
            nn.init.ones_(layer.weight)
        if origin in (None, PlainBatchNorm) or layer.activation or layer.use_global_stats:
            origin = PlainBatchNorm
        else:
            for name in _OPTIONS:
                del state[name]
        if issubclass(origin, nn.SyncBatchNorm):
            state["process_group"] = group.get()
        layer.__class__ = origin  # type: ignore[assignment]
    return model


def fused_layers(model: nn.Module) -> dict[str, str]:
    """What `fuse=True` found, by layer name: {"bn1": "relu+max_pool", "bn2": "add+relu", ...}."""
    return {
        name: fused
        for name, layer in model.named_modules()
        if isinstance(layer, SyncBN) and (fused := layer._fused())
    }


def folded_layers(model: nn.Module) -> list[str]:
    """The layers that were folded into their convolution in the last uncompiled training call."""
    return [name for name, m in model.named_modules() if isinstance(m, SyncBN) and m._was_folded]


def _sync_class(name: str, layer: nn.Module) -> type[SyncBN]:
    # `class Norm(nn.BatchNorm2d)` with only a constructor of its own loses nothing.
    additions = {"forward"} & set(vars(layer))
    for base in type(layer).__mro__:
        from_timm = base.__module__.startswith("timm.") and base.__name__ in _TIMM_LAYERS
        if from_timm or base in (*_TORCH_LAYERS, BatchNorm, PlainBatchNorm):
            break
        additions |= {
            key
            for key, value in vars(base).items()
            if key not in ("__init__", "__dict__", "__weakref__", "_check_input_dim")
            and not key.startswith("__annotate")
            and hasattr(value, "__get__")
        }
    if not additions:
        return SyncBNAct if from_timm and hasattr(layer, "act") else SyncBN
    fix = (
        "Run one forward pass first, so that it takes its final class."
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin)
        else "Replace it with a SyncBN yourself, or convert the other submodules one by one."
    )
    raise TypeError(
        f"cannot convert {name or 'the model'!r}: {type(layer).__name__} has its own "
        f"{', '.join(sorted(additions)[:3])}, which SyncBN would drop. {fix}"
    )


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(SCOPE, None)
        private.remove_hooks_of(module, Scope)
        if isinstance(module, SyncBN):
            for name in "_level", "_source", "_fusion", "_was_folded", "_fuses_act":
                vars(module).pop(name, None)


def _layers_after_convolutions(model: nn.Module) -> dict[nn.Module, type[nn.Module]]:
    """In a Sequential a layer gets no residual, and the convolution tells its dimensions."""
    return {
        layer: _NORM_AFTER[type(before)]
        for sequence in model.modules()
        if type(sequence) is nn.Sequential
        for before, layer in zip(sequence, list(sequence)[1:], strict=False)
        if type(before) in _NORM_AFTER
    }
