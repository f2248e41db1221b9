"""What every trainer must do to a model before it wraps it."""

import inspect
from typing import Any

from torch import nn

from ..batchnorm import SyncBN, convert_sync_batchnorm
from ..head._classifier import heads_of
from ..head.shards._holders import mark_tied_modules, splits_of
from ..runtime._torch_private import BatchNorm
from ..training._ddp import exclude_from_ddp


def adopt(model: nn.Module) -> bool:
    """Splits the heads that were made before the process group, and keeps all out of DDP.

    Returns whether the model holds any classes.
    """
    for head in heads_of(model):
        head._take_own_classes()
    if not splits_of(model):
        return False
    mark_tied_modules(model)
    exclude_from_ddp(model)
    return True


def conversion_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks them before any rank starts. A trainer fuses unless it is told not to."""
    inspect.signature(convert_sync_batchnorm).bind(None, **options)
    return {"fuse": True, **options}


def convert_unless_done(model: nn.Module, options: dict[str, Any]) -> None:
    """A model that the user has converted keeps its options, and the layers that they skipped."""
    layers = [module for module in model.modules() if isinstance(module, BatchNorm)]
    if layers and not any(isinstance(layer, SyncBN) for layer in layers):
        convert_sync_batchnorm(model, **options)
