"""The SyncBN layer: its options, and the record that it makes of each call."""

import itertools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..runtime import _torch_private as private
from ..runtime._groups import HasGroup
from .fusion import _compiler_pass
from .fusion._folding import FUSED, UNFUSED
from .fusion._placeholder import materialise
from .fusion._run import run_fused
from .fusion._usual import run_usual
from .paths import _choice, _debug
from .paths._call import NO_UPDATE, Call, Running
from .paths._compiled import is_compiling_to_run
from .paths._names import LAYERS
from .paths._replicas import Replicable
from .stages._activations import Activation, parse_activation
from .stages._settings import check_input, check_mask, fit_residual

_numbers = itertools.count()
DEFAULTS = {
    "activation": None,
    "negative_slope": 0.01,
    "fix_gamma": False,
    "use_global_stats": False,
}


class SyncBN(nn.SyncBatchNorm, HasGroup, Replicable):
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
        bias: False leaves out the shift.
    """

    _options: tuple[str, ...] = tuple(DEFAULTS)
    activation: str | None
    negative_slope: float
    fix_gamma: bool
    use_global_stats: bool

    # Set by conversion: the class to revert to, how much to fuse, what comes before the layer, such
    # as "conv", and what follows it, such as "add+relu".
    _origin: type[nn.Module] | None = None
    _level = UNFUSED
    _source: str | None = None
    _fusion: str | None = None
    _was_folded = False  # in its last training call
    _label_key: Tensor | None = None  # see paths/_labels.py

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
        LAYERS.add(self)
        _debug.read_setting()
        if self.fix_gamma and self.weight is not None:
            self.weight.requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_label_key"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        LAYERS.add(self)

    def reset_parameters(self) -> None:
        """torch 2.11's own expects a bias."""
        self.reset_running_stats()
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """`mask` has the shape of x without its channels. Where it is False, x is padding."""
        return self._forward(x, residual, self._activation(), mask=mask)

    def _activation(self) -> Activation:
        return parse_activation(self.activation, self.negative_slope)

    def _is_bare(self) -> bool:
        """Whether its forward is the batch norm and nothing else."""
        return self.activation is None and type(self).forward is SyncBN.forward

    def _exchanges(self) -> bool:
        uses_batch = self.training and not self.use_global_stats
        return uses_batch and self.sync and self._group.resolve() is not None

    def _forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        activation: Activation,
        may_wait: bool = True,
        mask: Tensor | None = None,
    ) -> Tensor:
        if type(x) is not Tensor and isinstance(x, torch.fx.Proxy):  # one node, like torch's own
            name = x.tracer.path_of_module(self)
            arguments = (x,) if residual is None else (x, residual)
            return x.tracer.create_proxy(
                "call_module", name, arguments, {} if mask is None else {"mask": mask}
            )
        if torch.compiler.is_compiling():
            if self._fusion_level() and is_compiling_to_run():
                _compiler_pass.install()
        elif mask is None:
            is_plain = type(x) is Tensor and residual is None
            y = run_usual(self, x, None, activation, may_wait) if is_plain else None
            return run_fused(self, x, residual, activation, may_wait) if y is None else y
        else:
            x, residual = materialise(x), materialise(residual)
        check_input(x, self.num_features)
        residual = None if residual is None else fit_residual(residual, x)
        call = self._call(x, residual, activation)
        if mask is not None:
            check_mask(mask, x)
            call.mask = mask
        return _choice.run(call)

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
            "fused": self._fused(),
        }
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in unusual.items() if v)])


# Training scripts look for torch's layers by name too. Pickles go by the qualified name.
SyncBN.__name__ = nn.SyncBatchNorm.__name__
