"""Keeps sharded heads out of DistributedDataParallel."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..head._classifier import heads_of
from ..runtime import _torch_private as private


def exclude_from_ddp(model: nn.Module) -> nn.Module:
    """Makes a DistributedDataParallel that later wraps `model` leave its sharded heads alone."""
    if isinstance(model, DistributedDataParallel):
        raise ValueError("call exclude_from_ddp before wrapping the model, not after.")
    sharded = {parameter for head in heads_of(model) for parameter in head.parameters()}
    if not sharded:
        raise ValueError(f"{type(model).__name__} holds no ShardedClassifier.")
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in sharded]
    private.ignore_in_ddp(model, names)
    return model
