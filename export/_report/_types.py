"""The reports. Their fields are a stored format: add to them with defaults, never change them."""

from dataclasses import dataclass, field
from typing import Literal

from ._base import Report

Status = Literal["passed", "failed", "not run", "built, not run"]


@dataclass
class TensorSpec:
    name: str
    dtype: str
    shape: list[int | str]  # a name stands for a dynamic axis

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass
class Comparison:
    """One output or layer against the reference.

    `error` is the largest difference over the reference's largest magnitude; for integers, the
    share of values that differ. It is None where `problem` says why there is no number.
    """

    name: str
    error: float | None
    tolerance: float
    problem: str = ""
    top1_agreement: float | None = None
    folded: list[str] = field(default_factory=list)  # batch norms folded into this layer

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


@dataclass(repr=False)
class ParityReport(Report):
    artifact: str
    backend: str
    status: Status
    precision: str = "fp32"
    reference: str = ""
    input_shapes: list[str] = field(default_factory=list)
    samples: int = 0
    outputs: list[Comparison] = field(default_factory=list)
    layers: list[Comparison] = field(default_factory=list)
    first_divergence: str | None = None  # a layer, or an output if every layer agrees
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass
class BatchNormFate:
    name: str
    kind: Literal["batch norm", "scale and shift"]  # the second: a chain of Mul and Add
    action: Literal["folded", "kept", "plugin"]
    into: list[str] = field(default_factory=list)
    reason: str = ""  # why it was kept
    copied_bytes: int = 0  # of weights that other nodes share


@dataclass
class MergedBranches:
    into: str
    branches: list[str]
    copied_bytes: int = 0


@dataclass(repr=False)
class FoldReport(Report):
    path: str
    batch_norms: list[BatchNormFate]
    merges: list[MergedBranches]
    weight_bytes_before: int
    weight_bytes_after: int
    parity: ParityReport | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def folded(self) -> list[BatchNormFate]:
        return [fate for fate in self.batch_norms if fate.action == "folded"]

    @property
    def kept(self) -> list[BatchNormFate]:
        return [fate for fate in self.batch_norms if fate.action == "kept"]

    @property
    def passed(self) -> bool:
        return self.parity is not None and self.parity.passed


@dataclass
class KeptInFp32:
    name: str
    op: str
    reason: str
