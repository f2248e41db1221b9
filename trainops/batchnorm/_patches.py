"""Every change that trainops makes to torch, none at import. docs/design/syncbn.md lists them.

Other libraries take SyncBN for torch's SyncBatchNorm. Most of these mend where it is not.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.algorithms.join import Join
from torch.nn.modules.module import register_module_module_registration_hook

from ..runtime import _torch_private as private
from ._converted import SyncBNAct, SyncBNSubclass
from ._layer import SyncBN
from .conversion._convert import convert_sync_batchnorm
from .conversion._plain import PlainBatchNorm
from .fusion import _tracer
from .fusion._backend import fuse_for_inductor
from .fusion._traced import batch_norm
from .paths._exchange import close_exchanges, stop_exchanges

_TORCH_FORWARDS = (private.BatchNorm.forward, nn.SyncBatchNorm.forward)
_WHY_JOIN_THROWS = (
    "SyncBN needs every rank in every step, so join() ends the loop on all ranks when one runs out "
    "of inputs. Give that rank empty batches, or all ranks the same number."
)


@functools.cache
def install() -> None:
    """When the first layer is built or loaded."""
    _spare_from_torch_converter()
    register_module_module_registration_hook(_check_replacement)
    _end_uneven_loops()
    private.let_ddp_take_on_cpu(SyncBN)
    private.before_group_ends(close_exchanges, ["shutdown", "abort"])
    private.before_group_ends(stop_exchanges, ["abort"])
    torch.compiler.allow_in_graph(batch_norm)


@functools.cache
def install_for(kind: type[SyncBN]) -> None:
    """When the first layer of a class is, for the tables that go by the exact class."""
    install()
    private.answer_fuse_modules(kind, _refuse_fuse_modules)


@functools.cache
def route_fused_calls() -> None:
    """When the first fused model is. The call finds its module anew, so copies need no care."""
    _tracer.hide_from_compilers()
    private.override_calls(_tracer.call_override)


def add_inductor_pass() -> None:
    """Whenever the user's compiler meets a fused layer, since they may have set their own since."""
    private.add_pre_grad_pass(fuse_for_inductor, _tracer.__file__)


@functools.cache
def upgrade_stored_modules(upgrade: Callable[[nn.Module], None]) -> None:
    """When a pickle holds the hooks of 0.1.0. Their modules get their state only afterwards."""
    set_state = nn.Module.__setstate__

    def upgrading(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        upgrade(module)

    nn.Module.__setstate__ = upgrading  # type: ignore[method-assign,assignment]


def _spare_from_torch_converter() -> None:
    convert: Callable[..., Any] = vars(nn.SyncBatchNorm)["convert_sync_batchnorm"].__func__

    def sparing(cls: type, module: nn.Module, process_group: ProcessGroup | None = None) -> Any:
        if not isinstance(module, SyncBN | PlainBatchNorm) and not issubclass(cls, SyncBN):
            return convert(cls, module, process_group)
        if isinstance(module, SyncBN):
            module.sync = True
        return convert_sync_batchnorm(module, process_group)

    nn.SyncBatchNorm.convert_sync_batchnorm = classmethod(sparing)  # type: ignore[method-assign,assignment]


def _check_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> Any:
    """Converters and freezers build a layer on the old one's tensors, and put it in its place."""
    old = private.children(parent).get(name)
    if not isinstance(old, SyncBN | PlainBatchNorm) or new is None or new is old:
        return None
    if not _would_lose_something(old, new) or not _shares_tensors(old, new):
        return None
    if isinstance(old, SyncBN) and type(new).forward in _TORCH_FORWARDS:
        old.sync = isinstance(new, nn.SyncBatchNorm)  # all that such a converter means to change
        return old
    if isinstance(old, SyncBNAct | SyncBNSubclass):  # the same would befall it unconverted
        return None
    raise TypeError(
        f"{type(new).__name__} would replace the layer {name!r} of {type(parent).__name__}, and "
        "drop its activation or options. To freeze it, set its use_global_stats and call "
        "requires_grad_(False). Otherwise make the activation a module of its own."
    )


def _would_lose_something(old: nn.Module, new: nn.Module) -> bool:
    if isinstance(new, SyncBN | PlainBatchNorm):
        return False
    is_frozen = not isinstance(new, private.BatchNorm)
    has_options = not is_frozen and (old.fix_gamma or old.use_global_stats)
    return isinstance(old, SyncBNAct | SyncBNSubclass) or bool(old.activation or has_options)


def _shares_tensors(old: nn.Module, new: nn.Module) -> bool:
    """The statistics, if it has any. A layer that shares only a weight is the user's own."""
    names = ("weight", "bias") if old.running_mean is None else ("running_mean", "running_var")
    pairs = [(getattr(old, key), getattr(new, key, None)) for key in names]
    shared = [
        own is theirs or (type(theirs) is Tensor and 0 != theirs.data_ptr() == own.data_ptr())
        for own, theirs in pairs
        if own is not None
    ]
    return bool(shared) and all(shared)


def _end_uneven_loops() -> None:
    """A rank that has joined takes part in DDP's collectives, and would not in ours."""
    enter, leave = Join.__enter__, Join.__exit__

    def needs_all_ranks(join: Join) -> bool:
        return any(
            isinstance(layer, SyncBN) and layer._exchanges()
            for model in private.joinables(join)
            if isinstance(model, nn.Module)
            for layer in model.modules()
        )

    def entering(join: Join) -> None:
        if needs_all_ranks(join):
            private.throw_on_early_termination(join)
        enter(join)

    def leaving(join: Join, kind: Any, error: Any, traceback: Any) -> None:
        try:
            leave(join, kind, error, traceback)
        except RuntimeError as own:
            error = own
            raise
        finally:
            if "exhausted" in str(error) and needs_all_ranks(join):
                error.add_note(_WHY_JOIN_THROWS)

    Join.__enter__, Join.__exit__ = entering, leaving  # type: ignore[method-assign,assignment]


def _refuse_fuse_modules(*_: Any) -> NoReturn:
    raise TypeError(
        "fuse_modules takes only torch's own layers. Call trainops.revert_sync_batchnorm(model) "
        "first."
    )
