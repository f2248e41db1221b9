"""Conversion between torch's batch norm layers and SyncBN.

Layers change class in place. So parameters, buffers, hooks, mode and every reference to a layer
stay as they are.
"""

import warnings
from collections.abc import Iterable
from typing import Literal, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from ...runtime._groups import GroupHandle
from ...runtime._subgroups import GroupSize
from ...runtime._torch_private import BatchNorm
from .._layer import DEFAULTS, SyncBN, patches
from ..fusion._folding import ALWAYS_FOLDED, FOLDED_WHERE_FASTER, FUSED
from ..fusion._tracer import TRACER, Tracer
from ..padding._neighbours import restore_forward
from ..paths._sites import SITES
from ._classes import sync_class
from ._plain import PlainBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_NORM_AFTER: dict[type, type[nn.Module]] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel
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
        fuse: Also runs the activations, additions, pools, resizes and depthwise convolutions around
            a layer in kernels of ours. `fused_layers` and `fusion_report` tell which.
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
    if not layers and not skipped:
        warnings.warn(f"{type(model).__name__} has no batch norm to convert.", stacklevel=2)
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
        _fuse(model, _LEVELS[fold])
    return model


def revert_sync_batchnorm(model: Model) -> Model:
    """Undoes conversion and fusion, in place, and returns the model.

    A converted layer gets its class back. One that was built as a SyncBN becomes a batch norm made
    of torch's own ops, which keeps its activation and residual.
    """
    _unfuse(model)
    simple = _layers_after_convolutions(model)
    for layer in model.modules():
        restore_forward(layer)
        if not isinstance(layer, SyncBN):
            continue
        state = vars(layer)
        state.pop("_reach", None)
        group, origin = state.pop("_group"), state.pop("_origin", None) or simple.get(layer)
        del state["sync"], state["_number"], state["_key"], SITES[layer]
        if layer.fix_gamma and layer.weight is not None:
            nn.init.ones_(layer.weight)
        has_options = layer.use_global_stats or (
            "activation" in layer._options and layer.activation
        )
        if origin in (None, PlainBatchNorm) or has_options:
            origin = PlainBatchNorm
        else:
            for name in layer._options:
                del state[name]
        if issubclass(origin, nn.SyncBatchNorm):
            state["process_group"] = group.get()
        layer.__class__ = origin  # type: ignore[assignment]
    return model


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


def _fuse(model: nn.Module, level: int) -> None:
    """Any part that the user may call gets a tracer. Only the outermost that is called uses it."""
    patches().route_fused_calls()
    holders = [m for m in model.modules() if any(isinstance(p, SyncBN) for p in m.modules())]
    gates = [part for holder in holders for part in holder.children() if _may_be_a_gate(part)]
    for module in *holders, *gates:
        if isinstance(module, SyncBN):
            module._level = level
        is_bare = type(module).forward is SyncBN.forward
        if not is_bare and not isinstance(module, _WRAPPERS):
            vars(module)[TRACER] = Tracer()


def _may_be_a_gate(module: nn.Module) -> bool:
    """Squeeze-and-excitation learns only 1x1 convolutions."""
    learners = [part for part in module.modules() if [*part.parameters(False)]]
    windows = {getattr(part, "kernel_size", None) for part in learners}
    return module not in learners and windows == {(1, 1)}


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(TRACER, None)
        if isinstance(module, SyncBN):
            vars(module).pop("_level", None)
            SITES[module].forget_outcomes()


def _layers_after_convolutions(model: nn.Module) -> dict[nn.Module, type[nn.Module]]:
    """In a Sequential a layer gets no residual, and the convolution tells its dimensions."""
    return {
        layer: _NORM_AFTER[type(before)]
        for sequence in model.modules()
        if type(sequence) is nn.Sequential
        for before, layer in zip(sequence, list(sequence)[1:], strict=False)
        if type(before) in _NORM_AFTER
    }
