"""Synchronised batch norm and class-sharded cross-entropy for PyTorch."""

from . import functional
from .batchnorm import (
    SyncBN,
    convert_sync_batchnorm,
    fused_layers,
    recompute_statistics,
    revert_sync_batchnorm,
)
from .cross_entropy import (
    ArcFace,
    CosFace,
    CosineClassifier,
    ModelParallelCrossEntropy,
    ShardedClassifier,
    ShardedCrossEntropyLoss,
    SparseSGD,
    class_range,
    clip_grad_norm_,
    exclude_from_ddp,
    load_checkpoint,
    save_checkpoint,
    sharded_cross_entropy,
)

__all__ = [
    "ArcFace",
    "CosFace",
    "CosineClassifier",
    "ModelParallelCrossEntropy",
    "ShardedClassifier",
    "ShardedCrossEntropyLoss",
    "SparseSGD",
    "SyncBN",
    "class_range",
    "clip_grad_norm_",
    "convert_sync_batchnorm",
    "exclude_from_ddp",
    "functional",
    "fused_layers",
    "load_checkpoint",
    "recompute_statistics",
    "revert_sync_batchnorm",
    "save_checkpoint",
    "sharded_cross_entropy",
]
