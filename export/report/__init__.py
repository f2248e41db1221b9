"""Results in; text for the terminal, a page, and versioned JSON out.

Each kind of report has a file, with its stored fields and what it says about them.
"""

from ._base import ParityError, Report, load_report, report_format
from ._engine import EngineReport
from ._export import ExportReport, KeptInFp32
from ._fold import BatchNormFate, FoldReport, MergedBranches
from ._parity import ParityReport
from ._types import Comparison, TensorSpec

__all__ = [
    "BatchNormFate",
    "Comparison",
    "EngineReport",
    "ExportReport",
    "FoldReport",
    "KeptInFp32",
    "MergedBranches",
    "ParityError",
    "ParityReport",
    "Report",
    "TensorSpec",
    "load_report",
    "report_format",
]
