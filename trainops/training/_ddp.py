"""Keeps sharded heads out of DistributedDataParallel."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..head.shards._holders import named_tensors, splits_of
from ..runtime import _torch_private as private


def exclude_from_ddp(model: nn.Module) -> nn.Module:
    """Makes a DistributedDataParallel that later wraps `model` leave its sharded heads alone."""
    if isinstance(model, DistributedDataParallel):
        raise ValueError("call exclude_from_ddp before wrapping the model, not after.")
    sharded = splits_of(model)
    if not sharded:
        raise ValueError(f"{type(model).__name__} holds no ShardedClassifier and no marked module.")
    names = [name for name, tensor in named_tensors(model) if tensor in sharded]
    # DDP's reducer writes a parameter of the root module with a leading dot.
    names += [f".{name}" for name in names if "." not in name]
    private.ignore_in_ddp(model, names)
    return model
