"""Conversion between torch's batch norm layers and SyncBN.

Layers change class in place. So parameters, buffers, hooks, mode and every reference to a layer
stay as they are.
"""

from collections.abc import Iterable
from typing import Literal, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ...runtime._groups import GroupHandle
from ...runtime._subgroups import GroupSize
from ...runtime._torch_private import BatchNorm
from .._layer import DEFAULTS, SyncBN
from ..fusion._folding import ALWAYS_FOLDED, FOLDED_WHERE_FASTER, FUSED
from ..fusion._scope import SCOPE, Scope
from ._classes import sync_class
from ._patterns import mark_fusions
from ._plain import PlainBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_NORM_AFTER: dict[type, type[nn.Module]] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_LEVELS = {False: FUSED, True: FOLDED_WHERE_FASTER, "always": ALWAYS_FOLDED}


def convert_sync_batchnorm(
    model: Model,
    process_group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    fold: bool | Literal["always"] = True,
    group_size: GroupSize | None = None,
    skip: Iterable[str | type[nn.Module]] = (),
) -> Model:
    """Turns every batch norm in `model` into a SyncBN, in place, and returns the model.

    Args:
        process_group: The ranks to synchronise. With None, a layer that has a group keeps it.
        fuse: Also runs the activations, residual additions and max pools that follow a layer in
            its kernels. `fused_layers` tells which.
        fold: With `fuse`, also folds a layer into the 1x1 convolution before it, where that is
            faster: `folded_layers` tells which. False never does; "always" does wherever it can.
        group_size: Synchronises each run of that many ranks, or with "node" each machine. "world"
            gives all ranks a communicator that DDP does not use. Pass it on every rank.
        skip: Names or classes of modules whose batch norms stay as they are.

    Raises:
        TypeError: For a subclass whose own behaviour would be lost. The model is then unchanged.
    """
    if fold not in _LEVELS:
        raise ValueError(f"fold must be True, False or 'always', not {fold!r}.")
    group, skipped = GroupHandle(process_group, group_size), _skipped(model, skip)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and layer not in skipped
    }
    classes = {m: sync_class(name, m) for name, m in layers.items() if not isinstance(m, SyncBN)}
    for layer, new_class in classes.items():
        origin, own_group = type(layer), vars(layer).pop("process_group", None)
        layer.__class__ = new_class
        assert isinstance(layer, SyncBN)
        if origin is not PlainBatchNorm:
            vars(layer).update({name: DEFAULTS[name] for name in layer._options})
        layer._configure(own_group)
        layer._origin = origin
    if process_group is not None or group_size is not None:
        for layer in layers.values():
            layer._group = group  # type: ignore[assignment]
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
        state.pop("_label_key", None)
        if layer.fix_gamma and layer.weight is not None:
            nn.init.ones_(layer.weight)
        has_options = state.get("use_global_stats") or not layer._activation().is_identity()
        if origin in (None, PlainBatchNorm) or has_options:
            origin = PlainBatchNorm
        else:
            for name in layer._options:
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


def _skipped(model: nn.Module, skip: Iterable[str | type[nn.Module]]) -> set[nn.Module]:
    named, found = dict(model.named_modules(remove_duplicate=False)), []
    for entry in [skip] if isinstance(skip, str | type) else skip:
        if isinstance(entry, type):
            found += [module for module in named.values() if isinstance(module, entry)]
        elif entry in named:
            found.append(named[entry])
        else:
            raise ValueError(
                f"skip takes classes and names of modules. The model has no {entry!r}."
            )
    return {part for module in found for part in module.modules()}


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(SCOPE, None)
        private.remove_hooks_of(module, Scope)
        private.Detour.remove(module)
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
