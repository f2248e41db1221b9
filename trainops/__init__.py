"""Synchronised batch norm and class-sharded cross-entropy for PyTorch."""

from . import _released, functional
from .batchnorm import (
    SyncBN,
    convert_sync_batchnorm,
    folded_layers,
    fused_layers,
    recompute_statistics,
    revert_sync_batchnorm,
)
from .head._classifier import ShardedClassifier
from .head._margins import ArcFace, CosFace, CosineClassifier
from .loss._model_parallel import ModelParallelCrossEntropy
from .loss._sharded import ShardedCrossEntropyLoss, class_range, sharded_cross_entropy
from .training._checkpoint import load_checkpoint, save_checkpoint
from .training._clipping import clip_grad_norm_
from .training._ddp import exclude_from_ddp
from .training._sparse_sgd import SparseSGD
from .training.capture._director import CaptureError, CaptureStats
from .training.capture._interludes import uncaptured
from .training.capture._module import capture_module
from .training.capture._step import capture_step

__all__ = [
    "ArcFace",
    "CaptureError",
    "CaptureStats",
    "CosFace",
    "CosineClassifier",
    "ModelParallelCrossEntropy",
    "ShardedClassifier",
    "ShardedCrossEntropyLoss",
    "SparseSGD",
    "SyncBN",
    "capture_module",
    "capture_step",
    "class_range",
    "clip_grad_norm_",
    "convert_sync_batchnorm",
    "exclude_from_ddp",
    "folded_layers",
    "functional",
    "fused_layers",
    "load_checkpoint",
    "recompute_statistics",
    "revert_sync_batchnorm",
    "save_checkpoint",
    "sharded_cross_entropy",
    "uncaptured",
]


_released.keep_old_paths()
