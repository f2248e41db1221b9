"""The SyncBN layer: its options, and the choice of a path for each call."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm

from .._groups import HasGroup
from . import _compiled, _debug, _passes, _replicas
from ._deferred import Call, Deferred, materialise
from ._evaluate import evaluate
from ._nccl import exchange_handle, sync_bn_op
from ._pool import Pool, max_pool
from ._scope import autograd_context, has_hooks
from ._settings import (
    RELU,
    SILU,
    Activation,
    Settings,
    check_count,
    check_input,
    fit_residual,
    is_untraced,
    parse_activation,
)
from ._stages import update_running

_numbers = itertools.count()


class SyncBN(_BatchNorm, HasGroup):
    """Batch norm over all ranks or DataParallel replicas: `activation(bn(x) + residual)`.

    Takes (batch, channels, ...) in any layout and floating dtype, and returns the same. The first
    five arguments and the state dict are those of `nn.BatchNorm2d`.

    Args:
        sync: False keeps the statistics local.
        process_group: The ranks to synchronise. None is the default group, if it has several.
        activation: "relu", "leaky_relu" (with `negative_slope`), "silu" or None.
        fix_gamma: Holds the scale at 1, with no gradient.
        use_global_stats: Normalises with the running statistics in training too.
    """

    # Set by conversion: the class to revert to, and what follows the layer, such as "add+relu".
    _origin: type[nn.Module] | None = None
    _fusion: str | None = None
    # Set while the module whose forward holds that pattern is running.
    _armed: object = None
    # Set on DataParallel replicas.
    _team: tuple[_replicas.Team, int] | None = None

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
        if type(x) is not Tensor:
            if isinstance(x, torch.fx.Proxy):  # one node, like torch's own layers
                name = x.tracer.path_of_module(self)
                arguments = (x,) if residual is None else (x, residual)
                return x.tracer.create_proxy("call_module", name, arguments, {})
            x = materialise(x)
        if residual is not None:
            residual = fit_residual(materialise(residual), x)
        elif self._fusion and self.activation is None and self._may_defer(x):
            return Deferred(Call(self, x))  # type: ignore[return-value]
        return self._normalise(x, residual, parse_activation(self.activation, self.negative_slope))

    def _may_defer(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return self.training and _compiled.is_compiling_to_run() and not has_hooks(self)
        return self._armed == autograd_context() and (self.training or x.is_cuda)

    def _expects_pool(self) -> bool:
        return not torch.compiler.is_compiling() and str(self._fusion).endswith("+max_pool")

    def _normalise(
        self,
        x: Tensor,
        residual: Tensor | None,
        activation: Activation,
        update: bool = True,
        pool: Pool | None = None,
    ) -> Tensor:
        # Small batches are bound by the host, so this method avoids what is slow in Python,
        # above all Module.__getattr__.
        check_input(x, self.num_features)
        try:
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # replicas and wrappers keep them elsewhere
            weight, bias = self.weight, self.bias
        settings = (None if self.fix_gamma else weight, bias, self.eps, *activation)
        if not self.training or self.use_global_stats:
            y = evaluate(x, residual, self.running_mean, self.running_var, Settings(*settings))
            return max_pool(y, pool)

        eager = not torch.compiler.is_compiling()
        group = self._group.resolve() if self.sync else None
        # A forward inside a backward is activation checkpointing repeating itself.
        repeating = eager and torch._C._current_graph_task_id() != -1
        update = update and self.track_running_stats and not repeating
        if self._team is not None and self.sync:
            part = _passes.ForwardPart(x, residual, Settings(*settings))
            return max_pool(self._normalise_replica(part, group, update), pool)

        check_backward = None
        if _debug.enabled and eager and group is not None:
            check_backward = _debug.check_forward(self, self._number, group)
        running = self._running() if update else (None, None, None, None)
        if x.numel() == self.num_features and (group is None or group.size() == 1):
            check_count(1)
        if is_untraced(x) and (handle := exchange_handle(group, x)) is not None:
            fused_pool = None
            if pool is not None and pool.fits_kernels(x):
                fused_pool, pool = pool, None
            y = sync_bn_op()(x, residual, *running, *settings, True, handle, fused_pool)
        else:
            name = None if group is None else group.group_name
            y, moments = _compiled.batch_norm(x, residual, *settings, group_name=name)
            update_running(moments, *running)
        if check_backward and y.requires_grad:
            y.register_hook(check_backward)
        return max_pool(y, pool)

    def _running(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, float | None]:
        buffers = self._buffers
        mean, var = buffers["running_mean"], buffers["running_var"]
        return mean, var, buffers["num_batches_tracked"], self.momentum

    def _normalise_replica(
        self, part: _passes.ForwardPart, group: ProcessGroup | None, update: bool
    ) -> Tensor:
        assert self._team is not None
        if torch._C._current_graph_task_id() != -1:
            raise NotImplementedError(
                "SyncBN cannot be checkpointed under DataParallel, whose replicas do not repeat "
                "their forward together. Use DistributedDataParallel."
            )
        team, index = self._team
        y, moments = team.normalise(index, part, group)
        if update and index == 0:
            update_running(moments, *team.original._running())  # type: ignore[operator]
        return y

    def _replicate_for_data_parallel(self) -> "SyncBN":
        replica = super()._replicate_for_data_parallel()
        replica._team = _replicas.enlist(self, replica)
        return replica

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.fix_gamma and self.weight is not None:
            nn.init.ones_(self.weight)

    def _fused(self) -> str | None:
        return self._fusion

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
        if type(x) is Tensor and residual is None and (activation := self._own_activation()):
            return self._normalise(x, None, activation)
        if isinstance(x, torch.fx.Proxy):
            return super().forward(x, residual)
        return self.act(self.drop(super().forward(x, residual)))

    def _own_activation(self) -> Activation | None:
        drop, act = self.drop, self.act
        if (
            not self._fuses_act
            or type(drop) is not nn.Identity
            or has_hooks(drop)
            or has_hooks(act)
        ):
            return None
        if type(act) is nn.ReLU:
            return RELU
        if type(act) is nn.SiLU:
            return SILU
        if type(act) is nn.LeakyReLU and act.negative_slope >= 0:
            return Activation(False, float(act.negative_slope))
        return None

    def _fused(self) -> str | None:
        activation = self._own_activation()
        return self._fusion if activation is None else str(activation)
