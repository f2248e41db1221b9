"""Cross-entropy and a classifier whose classes are split between ranks."""

from ._checkpoint import load_checkpoint, save_checkpoint
from ._classifier import ShardedClassifier
from ._loss import ShardedCrossEntropyLoss, class_range, sharded_cross_entropy
from ._margins import ArcFace, CosFace, CosineClassifier
from ._model_parallel import ModelParallelCrossEntropy
from ._sampling import SparseSGD
from ._training import clip_grad_norm_, exclude_from_ddp

__all__ = [
    "ArcFace",
    "CosFace",
    "CosineClassifier",
    "ModelParallelCrossEntropy",
    "ShardedClassifier",
    "ShardedCrossEntropyLoss",
    "SparseSGD",
    "class_range",
    "clip_grad_norm_",
    "exclude_from_ddp",
    "load_checkpoint",
    "save_checkpoint",
    "sharded_cross_entropy",
]
