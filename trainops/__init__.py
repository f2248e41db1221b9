"""Synchronised batch norm and class-sharded cross-entropy for PyTorch."""

from . import functional
from .batchnorm import (
    FusionReport,
    SyncBN,
    convert_sync_batchnorm,
    folded_layers,
    fused_layers,
    fusion_report,
    masked,
    recompute_statistics,
    revert_sync_batchnorm,
)
from .head._capped import CappedLinear
from .head._classifier import ShardedClassifier
from .head._custom_margin import CustomMargin
from .head._margins import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    CosineClassifier,
    InsightFaceMargin,
)
from .head.shards._holders import mark_sharded
from .loss._linear import sharded_linear
from .loss._model_parallel import ModelParallelCrossEntropy
from .loss._sharded import ShardedCrossEntropyLoss, class_range, sharded_cross_entropy
from .loss.pixels._iou import class_iou
from .loss.pixels._loss import pixel_cross_entropy
from .replay import CaptureError, CaptureStats, capture_module, capture_step, uncaptured
from .storage._files import DamagedCheckpointError
from .training._clipping import clip_grad_norm_
from .training._ddp import exclude_from_ddp
from .training._sparse_sgd import SparseSGD
from .training._whole import local_state_dict, whole_state_dict
from .training.checkpoints._foreign import load_classes
from .training.checkpoints._insightface import load_insightface_checkpoint
from .training.checkpoints._load import load_checkpoint
from .training.checkpoints._save import save_checkpoint

__version__ = "0.2.0"
__all__ = [
    "AdaFace",
    "ArcFace",
    "CappedLinear",
    "CaptureError",
    "CaptureStats",
    "CombinedMargin",
    "CosFace",
    "CosineClassifier",
    "CustomMargin",
    "DamagedCheckpointError",
    "FusionReport",
    "InsightFaceMargin",
    "ModelParallelCrossEntropy",
    "ShardedClassifier",
    "ShardedCrossEntropyLoss",
    "SparseSGD",
    "SyncBN",
    "capture_module",
    "capture_step",
    "class_iou",
    "class_range",
    "clip_grad_norm_",
    "convert_sync_batchnorm",
    "exclude_from_ddp",
    "folded_layers",
    "functional",
    "fused_layers",
    "fusion_report",
    "load_checkpoint",
    "load_classes",
    "load_insightface_checkpoint",
    "local_state_dict",
    "mark_sharded",
    "masked",
    "pixel_cross_entropy",
    "recompute_statistics",
    "revert_sync_batchnorm",
    "save_checkpoint",
    "sharded_cross_entropy",
    "sharded_linear",
    "uncaptured",
    "whole_state_dict",
]
