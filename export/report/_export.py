"""The report of a whole export. Like its parts, it is a stored format."""

from dataclasses import dataclass, field

from ._base import Report
from ._engine import EngineReport
from ._fold import FoldReport
from ._parity import ParityReport
from ._sections import Row, Section, count_text, size_text
from ._types import TensorSpec


@dataclass
class KeptInFp32:
    name: str
    op: str
    reason: str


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
    captured_by: str = "torch.export"  # or "torch.jit.trace" or "torch.jit.script"
    bytes: int | None = None  # of the file, with its side file
    triton: str | None = None  # the model's folder in the repository

    @property
    def passed(self) -> bool:
        """The ONNX file passed, and no engine failed. `engine.status` says whether that ran."""
        engine_failed = self.engine is not None and self.engine.status == "failed"
        return self.parity is not None and self.parity.passed and not engine_failed

    def _sections(self) -> list[Section]:
        interface = " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        size = "" if self.bytes is None else f", {size_text(self.bytes)}"
        summary = f"{self.path}, {self.precision}{size}, by {self.captured_by}: {interface}"
        found = [Section("Export", summary, notes=self.notes)]
        found += self.folding._own_sections("" if self.precision == "fp32" else " in fp32")
        if self.precision != "fp32":
            rows = [Row([node.name, node.op, node.reason], "warn") for node in self.kept_in_fp32]
            summary = f"{self.precision}, with {count_text(len(rows), 'node')} kept in fp32"
            found.append(Section("Precision", summary, "", ["Layer", "Operator", "Why"], rows))
        found += (
            self.parity._sections() if self.parity else [Section("Parity", "not checked", "warn")]
        )
        found += self.engine._sections() if self.engine else []
        return found + ([Section("Triton", self.triton)] if self.triton else [])
