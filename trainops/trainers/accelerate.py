"""`from trainops.trainers.accelerate import Accelerator`, in place of Accelerate's own."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import accelerate
from torch import Tensor, nn
from torch.optim import Optimizer

from ..head._classifier import heads_of
from ..head.shards._holders import splits_of
from ..head.shards._optimizer_state import as_own, parameters_of
from ..head.shards._split import Split
from ..replay._capture import Capture, capture_always
from ..training._clipping import clip_parameters
from ..training._whole import whole_states
from ._adopt import adopt, convert_unless_done

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """Converts, fuses and captures each model. Keeps heads out of DDP, and clips and saves them.

    Args:
        sync_batchnorm: False leaves the batch norms as they are.
        capture: False replays nothing.
    """

    _holding: tuple[nn.Module, ...] = ()  # the prepared models that hold classes
    _stepping: tuple[Optimizer, ...] = ()
    _is_saving = False
    _captures: tuple[Capture, ...] = ()
    sync_batchnorm = capture = True

    def __init__(
        self, *args: Any, sync_batchnorm: bool = True, capture: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.sync_batchnorm, self.capture = sync_batchnorm, capture

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (arg for arg in args if isinstance(arg, nn.Module)):
            self._adopt(model)
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._adopt(model)
        self._speed_up(model)
        if heads_of(model) == [model]:  # DDP refuses a module with nothing to average
            return super().prepare_model(model, *args[:1], **kwargs | {"evaluation_mode": True})
        return super().prepare_model(model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        plain = getattr(optimizer, "optimizer", optimizer)
        if plain not in self._stepping:
            self._stepping += (plain,)
            plain.register_load_state_dict_pre_hook(
                lambda loading, saved: as_own(loading, saved, self._splits())
            )
        return super().prepare_optimizer(optimizer, *args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._holding = self._stepping = self._captures = ()
        return super().free_memory(*objects)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (splits := self._splits()).keys().isdisjoint(parameters):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_parameters(parameters, splits, max_norm, float(norm_type))

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self._is_saving:
            return super().get_state_dict(model, unwrap)
        with whole_states([model], (), "get_state_dict", keep=True):
            return super().get_state_dict(model, unwrap)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process
        with self._whole("save_state", keep=writes):
            self._is_saving = True
            try:
                return super().save_state(*args, **kwargs)
            finally:
                self._is_saving = False

    def _whole(self, what: str, *, keep: bool, weights: bool = True) -> AbstractContextManager:
        sharded = self._splits().keys()
        optimizers = [o for o in self._stepping if not sharded.isdisjoint(parameters_of(o))]
        return whole_states(self._holding, optimizers, what, keep=keep, weights=weights)

    def _splits(self) -> dict[Tensor, Split]:
        return splits_of(nn.ModuleList(self._holding))

    def _replicates(self) -> bool:
        kind = self.distributed_type.value
        return kind == "NO" or kind.startswith("MULTI_")

    def _speed_up(self, model: nn.Module) -> None:
        if self.sync_batchnorm and self._replicates():
            convert_unless_done(model, {"fuse": True})
        is_new = not any(model in capture.models for capture in self._captures)
        if self.capture and self._replicates() and is_new:
            self._captures += (capture_always(model),)

    def _adopt(self, model: nn.Module) -> None:
        model = self.unwrap_model(model) if hasattr(model, "module") else model
        if model in self._holding or not splits_of(model):
            return
        if not self._replicates():
            kind = self.distributed_type.value
            raise ValueError(
                f"{kind} would take a rank's classes to be the same on all ranks. Train a model "
                "with a sharded head under DDP, or with fully_shard in a loop of your own."
            )
        adopt(model)
        self._holding += (model,)
