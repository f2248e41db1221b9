"""Results in; text for the terminal, a page, and versioned JSON out.

Each kind of report has a file, with its stored fields and what it says about them.
"""

from ._base import ParityError, Report, load_report, report_format
from ._engine import EngineReport
from ._export import ExportReport
from ._fold import BatchNormFate, FoldReport, MergedBranches
from ._parity import ParityReport
from ._profile import ArtifactProfile, LayerTime, ProfileReport, Timing
from ._quantisation import Budget, Quantisation, QuantisedLayer, QuantizeReport
from ._types import Accuracy, Comparison, Condition, KeptInFp32, TensorSpec

__all__ = [
    "Accuracy",
    "ArtifactProfile",
    "BatchNormFate",
    "Budget",
    "Comparison",
    "Condition",
    "EngineReport",
    "ExportReport",
    "FoldReport",
    "KeptInFp32",
    "LayerTime",
    "MergedBranches",
    "ParityError",
    "ParityReport",
    "ProfileReport",
    "Quantisation",
    "QuantisedLayer",
    "QuantizeReport",
    "Report",
    "TensorSpec",
    "Timing",
    "load_report",
    "report_format",
]
