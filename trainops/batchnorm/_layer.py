"""The SyncBN layer: its options, and the record that it makes of each call."""

import functools
import itertools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..runtime._groups import HasGroup
from .fusion._folding import FUSED, UNFUSED
from .fusion._traced import batch_norm, make_call
from .padding._reach import Reach
from .paths import _debug, _replicas
from .paths._choice import masked
from .paths._exchange import exchange_handle, group_of
from .paths._sites import make_key
from .stages._activations import parse_activation
from .stages._checks import check_input, check_mask, fit_residual

_numbers = itertools.count()
_STORED_PATTERNS = "_source", "_fusion", "_fuses_act", "_was_folded"
DEFAULTS = {
    "activation": None,
    "negative_slope": 0.01,
    "fix_gamma": False,
    "use_global_stats": False,
}


class SyncBN(nn.SyncBatchNorm, HasGroup, _replicas.Replicable):
    """Batch norm over all ranks or DataParallel replicas: `activation(bn(x) + residual)`.

    Takes (batch, channels, ...) in any layout and floating dtype, and returns the same. The first
    five arguments and the state dict are those of `nn.BatchNorm2d`.

    Args:
        momentum: The weight of the new batch. None gives a cumulative average.
        sync: False keeps the statistics local.
        process_group: The ranks to synchronise. None is the default group, if it has several.
            A group that you pass is always used.
        activation: "relu", "relu6", "leaky_relu" (with a `negative_slope` of 0 or more), "silu",
            "hardswish", "gelu", "gelu_tanh", "elu", "mish" or None.
        fix_gamma: Holds the scale at 1, with no gradient, also after loading a state dict.
        use_global_stats: Normalises with the running statistics in training too, with no exchange
            and no update.
        bias: False leaves out the shift.
    """

    _options: tuple[str, ...] = tuple(DEFAULTS)
    activation: str | None
    negative_slope: float
    fix_gamma: bool
    use_global_stats: bool

    # Set by conversion: the class to revert to, and how much to fuse.
    _origin: type[nn.Module] | None = None
    _level = UNFUSED
    _base: type["SyncBN"] | None = None  # of a class that `joined` made
    _key: Tensor  # see paths/_sites.py
    _reach: Reach | None = None  # from its first `masked` block on

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        sync: bool = True,
        *,
        process_group: ProcessGroup | None = None,
        activation: str | None = None,
        negative_slope: float = 0.01,
        fix_gamma: bool = False,
        use_global_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        if num_features < 1:
            raise ValueError(f"num_features must be 1 or more, not {num_features}.")
        if not eps >= 0:
            raise ValueError(f"eps must be 0 or more, not {eps}.")
        if isinstance(sync, ProcessGroup):  # where nn.SyncBatchNorm takes its group
            raise TypeError("SyncBN's sixth argument is sync. Pass the group as process_group=.")
        if use_global_stats and not track_running_stats:
            raise ValueError("use_global_stats needs running statistics: set track_running_stats.")
        parse_activation(activation, negative_slope)
        options: Any = {"device": device, "dtype": dtype}
        super().__init__(num_features, eps, momentum, affine, track_running_stats, None, **options)
        if not bias:
            self.register_parameter("bias", None)
        self.activation, self.negative_slope = activation, negative_slope
        self.fix_gamma, self.use_global_stats = fix_gamma, use_global_stats
        self._configure(process_group, sync)

    def _configure(self, process_group: ProcessGroup | None, sync: bool = True) -> None:
        self.process_group, self.sync, self._number = process_group, sync, next(_numbers)
        self._enrol()
        _debug.read_setting()
        if self.fix_gamma and self.weight is not None:
            self.weight.requires_grad_(False)

    def _enrol(self) -> None:
        patches().install_for(type(self))
        if self._level:
            patches().route_fused_calls()
        tensors = *self.parameters(False), *self.buffers(False), torch.empty(0)
        self._key = make_key(self, tensors[0].device)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._key = make_key(self, fn(self._key).device)
        return super()._apply(fn, recurse)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that is made at run time is named by the two from which it is made again."""
        if self._base is None:
            return super().__reduce_ex__(protocol)
        return self._base, (1,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: x for name, x in state.items() if name not in ("_key", "_reach")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin = state.get("_origin")
        if origin is not None and (kind := joined(type(self), origin)) is not type(self):  # type: ignore[arg-type]
            vars(self).clear()  # what the constructor has left
            self.__class__ = kind
            return self.__setstate__(state)
        super().__setstate__(state)
        # 0.1.0 stored what it had found, and the release before it no level.
        stored = [vars(self).pop(name, None) for name in _STORED_PATTERNS]
        if any(stored) and not self._level:
            self._level = FUSED
        return self._enrol()

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> Any:
        patches().install()
        return super().convert_sync_batchnorm(module, process_group)

    def reset_parameters(self) -> None:
        # torch 2.11's own expects a bias.
        self.reset_running_stats()
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """`mask` has the shape of x without its channels. Where it is False, x is padding."""
        return self._normalise(x, residual, mask)

    def _exchanges(self) -> bool:
        uses_batch = self.training and not self.use_global_stats
        return uses_batch and self.sync and self._group.resolve() is not None

    def _normalise(self, x: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        if type(x) is not Tensor and isinstance(x, torch.fx.Proxy):
            return self._as_node(x, residual, mask)
        check_input(x, self.num_features)
        if mask is not None:
            check_mask(mask, x)
        elif self._reach is not None:
            mask = self._reach.mask_for(x)
        uses_batch = self.training and not self.use_global_stats
        group = self._group.resolve() if uses_batch and self.sync else None
        name = None if group is None else group.group_name
        running: tuple[Any, ...] = ()
        if not uses_batch:
            running = self.running_mean, self.running_var
        elif self.track_running_stats:
            running = self.running_mean, self.running_var, self.num_batches_tracked, self.momentum
        has_activation, key = "activation" in self._options, self._key
        if torch.compiler.is_dynamo_compiling() and not _prepare(name, x.device, self._level):
            key = None  # type: ignore[assignment]
        named: Any = {
            "x": x,
            "residual": None if residual is None else fit_residual(residual, x),
            "mask": mask,
            "weight": None if self.fix_gamma else self.weight,
            "bias": self.bias,
            "eps": self.eps,
            "activation": self.activation if has_activation else None,
            "negative_slope": self.negative_slope if has_activation else 0.0,
            "batch_statistics": uses_batch,
            "running": running,
            "group": name,
            "key": key,
            "fusion": self._level,
        }
        if self._team is None or not (uses_batch and self.sync):
            return batch_norm(**named)
        together = functools.partial(_replicas.run, self._team)
        return (
            together(make_call(**named)) if mask is None else masked(make_call(**named), together)
        )

    def _as_node(self, x: Any, residual: Any, mask: Any) -> Any:
        """For torch.fx: one node, like torch's own layer."""
        if type(x.tracer).__module__.startswith("torch.ao."):
            raise TypeError(
                "FX quantisation folds only torch's own batch norms. Prepare the model before "
                "converting it, or call trainops.revert_sync_batchnorm(model) first and convert "
                "the prepared model."
            )
        path = x.tracer.path_of_module(self)
        if type(self).forward is SyncBN.forward:
            arguments, named = (x,) if residual is None else (x, residual), {"mask": mask}
            return x.tracer.create_proxy(
                "call_module", path, arguments, {} if mask is None else named
            )
        layer = x.tracer.create_proxy("get_attr", path, (), {})  # its forward does more
        return x.tracer.create_proxy("call_method", "_normalise", (layer, x, residual, mask), {})

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.fix_gamma and self.weight is not None:
            nn.init.ones_(self.weight)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script takes only torch's own layers. Call "
            "trainops.revert_sync_batchnorm(model) first, or use torch.export."
        )

    def _get_name(self) -> str:
        return type(self).__qualname__.rpartition(".")[2]

    def extra_repr(self) -> str:
        unusual = {
            "sync": None if self.sync else "False",
            "activation": "activation" in self._options and self.activation,
            "fix_gamma": self.fix_gamma,
            "use_global_stats": self.use_global_stats,
            "fuse": bool(self._level),
        }
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in unusual.items() if v)])


# Training scripts look for torch's layers by name too. Pickles go by the qualified name.
SyncBN.__name__ = nn.SyncBatchNorm.__name__


@functools.cache
def joined(base: type[SyncBN], origin: type) -> type[SyncBN]:
    """A converted layer's class. It stays what it was, for code that freezes or folds by class."""
    if issubclass(base, origin) or getattr(origin, "_is_reverted", False):
        return base
    bases = (origin, base) if getattr(base, "_stands_below", False) else (base, origin)
    members = {"_base": base, "__module__": bases[0].__module__, "__qualname__": base.__qualname__}
    return type(SyncBN.__name__, bases, members)


def patches() -> Any:
    from . import _patches  # they name classes that are built on this one

    return _patches


@torch.compiler.assume_constant_result
def _prepare(group: str | None, device: torch.device, level: int) -> bool:
    """Runs for real while the user's compiler traces a layer. False if that is for export."""
    if torch.compiler.is_exporting():
        return False
    if level:
        patches().add_inductor_pass()
    exchange_handle(group_of(group), torch.empty(0, device=device))
    return True
