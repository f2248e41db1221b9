"""What every trainer must do to a model before it wraps it."""

from torch import nn

from ..head._classifier import heads_of
from ..head.shards._holders import mark_tied_modules, splits_of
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
