"""`from trainops.trainers.transformers import Trainer`, in place of Transformers' own."""

from typing import Any

import transformers
from torch import Tensor, nn

from ..runtime._trees import map_leaves
from ..training._whole import whole_states
from ._adopt import adopt
from .accelerate import Accelerator

__all__ = ["Trainer"]


class _UseOfCount:
    """True while the model may yet read the count, and after that if it has."""

    _PASSING_ON = ("__get__", "to")

    def __init__(self) -> None:
        self.is_read = self.has_run = False

    def __bool__(self) -> bool:
        return self.is_read or not self.has_run

    def end_forward(self, *_: Any) -> None:
        self.has_run = True

    def watched(self, count: Tensor) -> Tensor:
        use = self

        class Count(Tensor):
            @classmethod
            def __torch_function__(
                cls, func: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                plain = map_leaves(
                    lambda _, x: count if type(x) is cls else x, (args, kwargs or {})
                )
                result = func(*plain[0], **plain[1])
                if getattr(func, "__name__", "") not in use._PASSING_ON:
                    use.is_read = True
                elif isinstance(result, Tensor):
                    return use.watched(result)
                return result

        return count.as_subclass(Count)


class Trainer(transformers.Trainer):
    """Takes the step of one process. It prepares the model as our Accelerator does."""

    model_accepts_loss_kwargs: Any
    _has_seen_a_loss = False

    def __init__(
        self, *args: Any, sync_batchnorm: bool = True, capture: bool = True, **kwargs: Any
    ) -> None:
        self._preparation = {"sync_batchnorm": sync_batchnorm, "capture": capture}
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

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Trainer takes any model with `**kwargs` to divide its loss by `num_items_in_batch`.

        Most image models return a mean instead, so the first call sees whether the count is read.
        """
        is_open = self.model_accepts_loss_kwargs and not self._has_seen_a_loss
        if not (is_open and isinstance(num_items_in_batch, Tensor)):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self.model_accepts_loss_kwargs = use = _UseOfCount()
        try:
            with model.register_forward_hook(use.end_forward):
                result = super().compute_loss(
                    model, inputs, return_outputs, use.watched(num_items_in_batch)
                )
        finally:
            self.model_accepts_loss_kwargs = bool(use)
        self._has_seen_a_loss = True
        return result

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator  # Trainer has no way to be handed one
        vars(self.accelerator).update(self._preparation)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        assert self.model is not None
        with whole_states([self.model], (), "save_model", keep=self.args.should_save):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert isinstance(self.accelerator, Accelerator)
        with self.accelerator._whole("a checkpoint", keep=self.args.should_save, weights=False):
            super()._save_optimizer_and_scheduler(output_dir)
