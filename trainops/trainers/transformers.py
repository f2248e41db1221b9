"""`from trainops.trainers.transformers import Trainer`, in place of Transformers' own."""

from typing import Any

import transformers

from ..training._whole import whole_states
from ._adopt import adopt
from .accelerate import Accelerator

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """Leaves heads out of DDP, clips by the norm of all classes, and saves them all."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.model is None or not adopt(self.model):
            return
        # In both cases Trainer takes the loss for a rank's share, and multiplies it by the ranks.
        self.model_accepts_loss_kwargs = False
        if self.compute_loss_func is not None:
            raise ValueError(
                "Trainer would scale a head's loss, which already covers all ranks. Return it "
                "from the model's forward, and leave out compute_loss_func."
            )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator  # Trainer has no way to be handed one

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        assert self.model is not None
        with whole_states([self.model], (), "save_model", keep=self.args.should_save):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert isinstance(self.accelerator, Accelerator)
        with self.accelerator._whole("a checkpoint", keep=self.args.should_save, weights=False):
            super()._save_optimizer_and_scheduler(output_dir)
