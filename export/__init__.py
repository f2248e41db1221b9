"""Folds batch norms, exports to ONNX and TensorRT, and proves that the result is the same model."""

import importlib
from typing import TYPE_CHECKING, Any

from .core._errors import ExportError
from .report import (
    Accuracy,
    ArtifactProfile,
    BatchNormFate,
    Budget,
    Comparison,
    Condition,
    EngineReport,
    ExportReport,
    FoldReport,
    KeptInFp32,
    Latency,
    LayerTime,
    MergedBranches,
    ParityError,
    ParityReport,
    ProfileReport,
    Quantisation,
    QuantisedLayer,
    QuantizeReport,
    Task,
    TaskScore,
    TensorSpec,
    Timing,
    load_report,
)

if TYPE_CHECKING:
    from .commands._export import export
    from .commands._fold import fold
    from .commands._profile import profile
    from .commands._quantize import quantize
    from .commands._triton import write_triton_repository
    from .commands._validation_loss import add_validation_loss
    from .commands._verify import assert_parity, verify
    from .engine._build import build_engine
    from .load._checkpoint import load_weights
    from .load._images import ImageFolder
    from .load._model import load_model
    from .runtimes.tensorrt._engine import Engine

# These load torch and ONNX Runtime, which takes seconds, so they wait for their first use.
_HOMES = {
    "Engine": ".runtimes.tensorrt._engine",
    "ImageFolder": ".load._images",
    "add_validation_loss": ".commands._validation_loss",
    "assert_parity": ".commands._verify",
    "build_engine": ".engine._build",
    "export": ".commands._export",
    "fold": ".commands._fold",
    "load_model": ".load._model",
    "load_weights": ".load._checkpoint",
    "profile": ".commands._profile",
    "quantize": ".commands._quantize",
    "verify": ".commands._verify",
    "write_triton_repository": ".commands._triton",
}

__all__ = [
    "Accuracy",
    "ArtifactProfile",
    "BatchNormFate",
    "Budget",
    "Comparison",
    "Condition",
    "Engine",
    "EngineReport",
    "ExportError",
    "ExportReport",
    "FoldReport",
    "ImageFolder",
    "KeptInFp32",
    "Latency",
    "LayerTime",
    "MergedBranches",
    "ParityError",
    "ParityReport",
    "ProfileReport",
    "Quantisation",
    "QuantisedLayer",
    "QuantizeReport",
    "Task",
    "TaskScore",
    "TensorSpec",
    "Timing",
    "add_validation_loss",
    "assert_parity",
    "build_engine",
    "export",
    "fold",
    "load_model",
    "load_report",
    "load_weights",
    "profile",
    "quantize",
    "verify",
    "write_triton_repository",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
