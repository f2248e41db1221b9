"""The report of a build. It is also the record beside an engine, so a stored format."""

from dataclasses import dataclass, field, replace

from ._base import Report
from ._parity import ParityReport, lead
from ._sections import TONES, Row, Section
from ._types import Condition, PaddedOutput, TensorSpec


@dataclass(repr=False)
class EngineReport(Report):
    """What `build_engine` returns, and stores beside the engine."""

    path: str
    bytes: int
    sha256: str
    tensorrt: str  # the edition: "tensorrt" or "tensorrt-rtx"
    tensorrt_version: str
    precision: str
    tf32: bool
    workspace_bytes: int | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    profile: dict[str, list[int]]  # [min, opt, max] for each dynamic axis
    plugins: list[str]
    onnx: str  # relative to the engine's folder
    onnx_sha256: str
    parity: ParityReport | None = None
    notes: list[str] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)  # those of the ONNX file
    turing: bool = False
    padded: list[PaddedOutput] = field(default_factory=list)
    quantised_share: float | None = None  # of the multiply-adds, as the plan's kernels have it
    fp16_bytes: int | None = None  # of the same layers' engine, if it had to be built to compare

    @property
    def is_larger(self) -> bool:
        return self.fp16_bytes is not None and self.bytes > self.fp16_bytes

    @property
    def status(self) -> str:
        if self.is_larger:
            return "larger than fp16"
        return self.parity.status if self.parity else "built, not run"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def facts(self) -> dict[str, str]:
        ranges = (f"{axis} {':'.join(map(str, sizes))}" for axis, sizes in self.profile.items())
        cards = "Turing and later" if self.turing else "Ampere and later; --turing adds Turing"
        rules = " and ".join(map(str, self.conditions))
        more = {
            "Cards": cards if self.tensorrt == "tensorrt-rtx" else "",
            "Right only where": rules,
            "Kernels": self._kernels() if self.precision in ("int8", "fp8") else "",
            "In fp16": f"{self.fp16_bytes / 2**20:,.2f} MiB" if self.fp16_bytes else "",
        }
        return {
            "Engine": f"{self.path} ({self.bytes / 2**20:,.2f} MiB): {self.status}",
            "Built by": f"{self.tensorrt} {self.tensorrt_version}",
            "Precision": f"{self.precision}, TF32 {'allowed' if self.tf32 else 'off'}",
            "Inputs": ", ".join(map(str, self.inputs)),
            "Profile": ", ".join(ranges) or "fixed shapes",
            "Plugins": ", ".join(self.plugins) or "none",
        } | {name: fact for name, fact in more.items() if fact}

    def _kernels(self) -> str:
        if self.quantised_share is None:
            return f"their share in {self.precision} is unknown"
        return f"{self.quantised_share:.1%} of the multiply-adds in {self.precision}"

    def _lead(self) -> list[Section]:
        return lead(self.path, self.parity, self.status)

    def _sections(self) -> list[Section]:
        facts = self.facts()
        summary, tone = facts.pop("Engine"), TONES.get(self.status, "warn")
        rows = [Row([name, fact]) for name, fact in facts.items()]
        engine = Section(
            "Engine", summary, tone, ["Setting", "Value"], rows, self.notes, whole=True
        )
        if self.parity and self.status == "built, not run":
            return [replace(engine, notes=self.notes + self.parity.notes)]
        return [engine, *(self.parity._sections() if self.parity else [])]
