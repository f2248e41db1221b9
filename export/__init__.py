"""Folds batch norms, exports to ONNX and TensorRT, and proves that the result is the same model."""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import ExportError, ParityError
from ._report import (
    BatchNormFate,
    Comparison,
    EngineReport,
    ExportReport,
    FoldReport,
    KeptInFp32,
    MergedBranches,
    ParityReport,
    TensorSpec,
    load_report,
)

if TYPE_CHECKING:
    from ._export import export
    from ._fold_file import fold
    from ._load import load_model, load_weights
    from ._parity._verify import assert_parity, verify
    from .engine._build import build_engine
    from .engine._runtime import Engine
    from .engine._validation_loss import add_validation_loss

# These load torch and ONNX Runtime, which takes seconds, so they wait for their first use.
_HOMES = {
    "Engine": ".engine._runtime",
    "add_validation_loss": ".engine._validation_loss",
    "assert_parity": "._parity._verify",
    "build_engine": ".engine._build",
    "export": "._export",
    "fold": "._fold_file",
    "load_model": "._load",
    "load_weights": "._load",
    "verify": "._parity._verify",
}

__all__ = [
    "BatchNormFate",
    "Comparison",
    "Engine",
    "EngineReport",
    "ExportError",
    "ExportReport",
    "FoldReport",
    "KeptInFp32",
    "MergedBranches",
    "ParityError",
    "ParityReport",
    "TensorSpec",
    "add_validation_loss",
    "assert_parity",
    "build_engine",
    "export",
    "fold",
    "load_model",
    "load_report",
    "load_weights",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
