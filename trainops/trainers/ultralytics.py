"""Ultralytics' `attach(YOLO("yolo11n.pt")).train(...)`."""

import functools
from typing import Any, TypeVar

import ultralytics
from torch.torch_version import TorchVersion
from ultralytics.engine.model import Model

from ..batchnorm import convert_sync_batchnorm, revert_sync_batchnorm
from ..replay._capture import capture_always
from ._adopt import conversion_options

__all__ = ["attach"]

AnyModel = TypeVar("AnyModel", bound=Model)
_OLDEST = "8.4.190"


def attach(model: AnyModel, *, capture: bool = True, **options: Any) -> AnyModel:
    """Has `model.train` convert, fuse and capture the network that it builds, on every rank.

    Takes the keywords of `convert_sync_batchnorm`, and returns the model.
    """
    if TorchVersion(ultralytics.__version__) < _OLDEST:
        raise ImportError(
            f"trainops needs ultralytics {_OLDEST} or later, whose ranks get the model's "
            f"callbacks. Upgrade it from {ultralytics.__version__}."
        )
    prepare = functools.partial(_prepare, capture=capture, options=conversion_options(options))
    model.add_callback("on_pretrain_routine_end", prepare)
    model.add_callback("on_train_epoch_end", _keep_checkpoints_plain)
    model.add_callback("teardown", _finish)
    return model


def _prepare(trainer: Any, capture: bool, options: dict[str, Any]) -> None:
    """By now the average has its own copy, which is what a checkpoint holds."""
    convert_sync_batchnorm(trainer.model, **options)
    trainer.trainops_capture = capture_always(trainer.model) if capture else None


def _keep_checkpoints_plain(trainer: Any) -> None:
    """After a NaN, the trainer copies the converted model for a new average."""
    if trainer.ema:
        revert_sync_batchnorm(trainer.ema.ema)


def _finish(trainer: Any) -> None:
    trainer.trainops_capture = None
