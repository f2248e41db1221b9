"""Results in; text for the terminal, a page, and versioned JSON out.

Each kind of report has a file, with its stored fields and what it says about them.
"""

# ruff: noqa: F401 (the package above lists the public names)

from ._base import ParityError, Report, load_report, report_format
from ._engine import EngineReport
from ._export import ExportReport
from ._fold import BatchNormFate, FoldReport, MergedBranches
from ._parity import ParityReport
from ._profile import ArtifactProfile, LayerTime, ProfileReport, Timing
from ._quantisation import Budget, Quantisation, QuantisedLayer, QuantizeReport
from ._types import (
    Accuracy,
    Comparison,
    Condition,
    Drawing,
    KeptInFp32,
    Latency,
    PaddedOutput,
    Task,
    TaskScore,
    TensorSpec,
)
