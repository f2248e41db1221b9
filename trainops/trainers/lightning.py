"""Lightning's `Trainer(plugins=SyncBNPlugin(), strategy=ShardedHeadStrategy())`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from ..batchnorm import convert_sync_batchnorm, revert_sync_batchnorm
from ..head.shards._holders import splits_of
from ..head.shards._optimizer_state import as_own, parameters_of
from ..replay import capture_module
from ..training._clipping import clip_parameters
from ..training._whole import whole_states
from ._adopt import adopt, conversion_options

__all__ = ["ShardedHeadStrategy", "SyncBNPlugin"]


class SyncBNPlugin(LayerSync):
    """In place of `sync_batchnorm=True`: converts, fuses and captures the model for `fit`.

    Takes the keywords of `convert_sync_batchnorm`.
    """

    def __init__(self, *, capture: bool = True, **options: Any) -> None:
        self._captures, self._options = capture, conversion_options(options)
        self._has_captured = False

    def apply(self, model: nn.Module) -> nn.Module:
        convert_sync_batchnorm(model, **self._options)
        self._has_captured = self._captures and "forward" not in vars(model)
        return capture_module(model) if self._has_captured else model

    def revert(self, model: nn.Module) -> nn.Module:
        if self._has_captured:
            vars(model).pop("forward", None)
        return revert_sync_batchnorm(model)


class ShardedHeadStrategy(DDPStrategy):
    """DDP that leaves heads alone, clips by the norm of all classes, and saves them all."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("start_method", "popen") != "popen":
            raise ValueError(
                "with this start_method, Lightning hands back only the first rank's classes. "
                "Leave it out, and run the training as a script."
            )
        super().__init__(*args, **kwargs)

    @property
    def _module(self) -> nn.Module:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: Trainer) -> None:
        if adopt(self._module):
            # On the instance, since the plugin's class depends on the precision.
            self.precision_plugin.clip_grad_by_norm = self._clip  # type: ignore[method-assign]
        super().setup(trainer)

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_parameters(parameters_of(optimizer), splits_of(self._module), clip_val, 2.0)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with whole_states([self._module], (), "save_checkpoint", keep=self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        if splits_of(self._module).keys().isdisjoint(parameters_of(optimizer)):
            return super().optimizer_state(optimizer)
        with whole_states(
            [self._module], [optimizer], "save_checkpoint", keep=self.is_global_zero, weights=False
        ):
            return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        splits = splits_of(self._module)
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        states = [as_own(optimizer, saved, splits) for optimizer, saved in pairs]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})
