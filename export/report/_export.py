"""The report of a whole export. Like its parts, it is a stored format."""

from dataclasses import dataclass, field

from ._base import Report
from ._engine import EngineReport
from ._fold import FoldReport
from ._parity import ParityReport, lead
from ._quantisation import Quantisation, precision_section
from ._sections import Section
from ._types import KeptInFp32, Latency, TensorSpec
from ._verdict import costs

_NO_PASS = ("failed", "inconclusive", "larger than fp16")


@dataclass(repr=False)
class ExportReport(Report):
    """What `export` returns.

    Every report holds its `command` and the libraries' `versions`. Print it, or call `to_text`,
    `to_dict`, `to_json`, `to_html` or `save(path)`.
    """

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
    quantisation: Quantisation | None = None
    latency: Latency | None = None  # on this CPU
    pipeline: list[str] = field(default_factory=list)  # the steps before and after the network

    @property
    def passed(self) -> bool:
        """The ONNX file passed, and no engine failed. `engine.status` says whether that ran."""
        engine_failed = self.engine is not None and self.engine.status in _NO_PASS
        return self.parity is not None and self.parity.passed and not engine_failed

    def _lead(self) -> list[Section]:
        subject, failure = self.path, self.quantisation.failure if self.quantisation else ""
        if self.engine:
            subject += f"; {self.engine.path}: {self.engine.status}"
            failure = "failed" * (self.engine.status in _NO_PASS)
        fp32_size = None if self.precision == "fp32" else self.folding.weight_bytes_after
        found = lead(subject, self.parity, failure)
        return found + costs(self.bytes, fp32_size, self.latency)

    def _sections(self) -> list[Section]:
        interface = " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        summary = f"{self.path}, {self.precision}, by {self.captured_by}: {interface}"
        found = [Section("Export", summary, notes=self.notes)]
        found += [Section("Pipeline", "; ".join(self.pipeline))] * bool(self.pipeline)
        found += self.folding._own_sections("" if self.precision == "fp32" else " in fp32")
        found += self.quantisation._sections() if self.quantisation else []
        floats = self.quantisation.float_precision if self.quantisation else self.precision
        if floats in ("fp16", "bf16"):
            found.append(precision_section(floats, self.kept_in_fp32))
        found += (
            self.parity._sections() if self.parity else [Section("Parity", "not checked", "warn")]
        )
        found += self.engine._sections() if self.engine else []
        return found + ([Section("Triton", self.triton)] if self.triton else [])
