"""The SyncBN layer: its options, and the record that it makes of each call."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..runtime import _torch_private as private
from ..runtime._groups import HasGroup
from ..runtime._torch_private import BatchNorm
from .fusion import _compiler_pass
from .fusion._folding import FUSED, UNFUSED
from .fusion._run import run_fused
from .fusion._scope import is_watched
from .fusion._spellings import module_as_activation
from .paths import _choice, _debug
from .paths._call import NO_UPDATE, Call, Running
from .paths._compiled import is_compiling_to_run
from .paths._replicas import Replicable
from .stages._activations import IDENTITY, Activation, parse_activation
from .stages._settings import check_input, fit_residual

_numbers = itertools.count()


class SyncBN(BatchNorm, HasGroup, Replicable):
    """Batch norm over all ranks or DataParallel replicas: `activation(bn(x) + residual)`.

    Takes (batch, channels, ...) in any layout and floating dtype, and returns the same. The first
    five arguments and the state dict are those of `nn.BatchNorm2d`.

    Args:
        sync: False keeps the statistics local.
        process_group: The ranks to synchronise. None is the default group, if it has several.
        activation: "relu", "relu6", "leaky_relu" (with `negative_slope`), "silu", "hardswish",
            "gelu", "gelu_tanh", "elu", "mish" or None.
        fix_gamma: Holds the scale at 1, with no gradient.
        use_global_stats: Normalises with the running statistics in training too.
    """

    # Set by conversion: the class to revert to, how much to fuse, what comes before the layer, such
    # as "conv", and what follows it, such as "add+relu".
    _origin: type[nn.Module] | None = None
    _level = UNFUSED
    _source: str | None = None
    _fusion: str | None = None
    _was_folded = False  # in its last training call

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
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(
            process_group, sync, activation, negative_slope, fix_gamma, use_global_stats
        )

    def _configure(
        self,
        process_group: ProcessGroup | None,
        sync: bool = True,
        activation: str | None = None,
        negative_slope: float = 0.01,
        fix_gamma: bool = False,
        use_global_stats: bool = False,
    ) -> None:
        self.process_group = process_group
        self.sync = sync
        self.activation = activation
        self.negative_slope = negative_slope
        self.fix_gamma = fix_gamma
        self.use_global_stats = use_global_stats
        self._number = next(_numbers)
        _debug.read_setting()
        if fix_gamma and self.weight is not None:
            self.weight.requires_grad_(False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._forward(x, residual, parse_activation(self.activation, self.negative_slope))

    def _forward(
        self, x: Tensor, residual: Tensor | None, activation: Activation, may_wait: bool = True
    ) -> Tensor:
        if type(x) is not Tensor and isinstance(x, torch.fx.Proxy):  # one node, like torch's own
            name = x.tracer.path_of_module(self)
            arguments = (x,) if residual is None else (x, residual)
            return x.tracer.create_proxy("call_module", name, arguments, {})
        if not torch.compiler.is_compiling():
            return run_fused(self, x, residual, activation, may_wait)
        if self._fusion_level() and is_compiling_to_run():
            _compiler_pass.install()
        check_input(x, self.num_features)
        residual = None if residual is None else fit_residual(residual, x)
        return _choice.run(self._call(x, residual, activation))

    def _call(self, x: Tensor, residual: Tensor | None, activation: Activation) -> Call:
        # Small batches are bound by the host, so this avoids Module.__getattr__, which is slow.
        try:
            parameters = private.own_parameters(self)
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # replicas and wrappers keep them elsewhere
            weight, bias = self.weight, self.bias
        if self.fix_gamma:
            weight = None
        if not self.training or self.use_global_stats:
            running: Running = self.running_mean, self.running_var, None, None
            return Call(self, x, residual, weight, bias, activation, False, None, running)
        group = self._group.resolve() if self.sync else None
        running = self._running() if self.track_running_stats else NO_UPDATE
        return Call(self, x, residual, weight, bias, activation, True, group, running)

    def _running(self) -> Running:
        buffers = private.own_buffers(self)
        mean, var = buffers["running_mean"], buffers["running_var"]
        return mean, var, buffers["num_batches_tracked"], self.momentum

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.fix_gamma and self.weight is not None:
            nn.init.ones_(self.weight)

    def _fusion_level(self) -> int:
        return self._level or (FUSED if self._fusion else UNFUSED)  # the first release has no level

    def _fused_after(self) -> str | None:
        return self._fusion

    def _fused(self) -> str | None:
        after = self._fused_after()
        return "+".join(filter(None, [self._source, "bn", after])) if self._source else after

    def extra_repr(self) -> str:
        unusual = {
            "sync": None if self.sync else "False",
            "activation": self.activation,
            "fix_gamma": self.fix_gamma,
            "use_global_stats": self.use_global_stats,
            "fused": self._fused(),
        }
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in unusual.items() if v)])


class SyncBNAct(SyncBN):
    """A converted timm `BatchNormAct2d`, which carries its own dropout and activation."""

    drop: nn.Module
    act: nn.Module
    _fuses_act = False

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, torch.fx.Proxy):
            return self.act(self.drop(self._as_function(x, residual)))
        if (
            not torch.compiler.is_compiling()
            and self.activation is None
            and (fused := self._own_activation())
        ):
            return self._forward(x, residual, fused)
        return self.act(self.drop(self._without_act(x, residual)))

    def _as_function(self, x: Any, residual: Any) -> Any:
        """For torch.fx: the batch norm alone, so that `drop` and `act` keep their own nodes."""
        layer = x.tracer.create_proxy("get_attr", x.tracer.path_of_module(self), (), {})
        return x.tracer.create_proxy("call_method", "_without_act", (layer, x, residual), {})

    def _without_act(self, x: Tensor, residual: Tensor | None) -> Tensor:
        own = parse_activation(self.activation, self.negative_slope)
        return self._forward(x, residual, own, may_wait=False)

    def _own_activation(self) -> Activation | None:
        """What `act(drop(z))` comes to, if that can be fused."""
        drop, act = private.children(self).get("drop"), private.children(self).get("act")
        if (
            not self._fuses_act
            or drop is None
            or act is None
            or is_watched(drop)
            or is_watched(act)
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
