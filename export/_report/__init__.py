from ._base import Report, load_report, report_format
from ._engine import EngineReport
from ._export import ExportReport
from ._types import (
    BatchNormFate,
    Comparison,
    FoldReport,
    KeptInFp32,
    MergedBranches,
    ParityReport,
    TensorSpec,
)

__all__ = [
    "BatchNormFate",
    "Comparison",
    "EngineReport",
    "ExportReport",
    "FoldReport",
    "KeptInFp32",
    "MergedBranches",
    "ParityReport",
    "Report",
    "TensorSpec",
    "load_report",
    "report_format",
]
