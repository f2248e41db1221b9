"""The report of a whole export. Like its parts, it is a stored format."""

from dataclasses import dataclass, field

from ._base import Report
from ._engine import EngineReport
from ._types import FoldReport, KeptInFp32, ParityReport, TensorSpec


@dataclass(repr=False)
class ExportReport(Report):
    path: str
    precision: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    folding: FoldReport
    kept_in_fp32: list[KeptInFp32] = field(default_factory=list)
    parity: ParityReport | None = None
    engine: EngineReport | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """The ONNX file passed, and no engine failed. `engine.status` says whether that ran."""
        engine_failed = self.engine is not None and self.engine.status == "failed"
        return self.parity is not None and self.parity.passed and not engine_failed
