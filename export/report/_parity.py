"""The verdict on an artifact. A stored format."""

from dataclasses import dataclass, field
from typing import Literal

from ._base import Report
from ._sections import TONES, Row, Section, count_text
from ._types import Accuracy, Comparison, Condition, Task
from ._verdict import task_figures, task_scores, verdict

Status = Literal["passed", "failed", "inconclusive", "not run", "built, not run"]


@dataclass(repr=False)
class ParityReport(Report):
    """What `verify` returns. `passed` is true only if `status` is "passed"."""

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
    data: str = ""  # what it was, and how it was prepared
    accuracy: Accuracy | None = None
    conditions: list[Condition] = field(default_factory=list)
    task: Task | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def _lead(self) -> list[Section]:
        return lead(self.artifact, self)

    def _sections(self) -> list[Section]:
        summary = f"{self.status} on {self.backend}"
        if self.outputs or self.layers:
            summary += f" in {self.precision}, against {self.reference}"
            summary += f", on {count_text(self.samples, 'sample')} ({'; '.join(self.input_shapes)})"
        tone = TONES.get(self.status, "warn")
        columns = ["Output", "Error", "Tolerance", "Result", "Top-1 agreement", "Worst cosine"]
        rows = [
            _row(output, _percent(output.top1_agreement), _cosine(output.worst_cosine))
            for output in self.outputs
        ]
        found = [Section("Parity", summary, tone, columns, rows, self.notes, rank=0)]
        if self.conditions:
            rules = " and ".join(map(str, self.conditions))
            found.append(Section("Sizes", f"the file is right only where {rules}", "warn"))
        if self.data:
            found.append(Section("Data", self.data))
        if self.task and self.task.drawings:
            summary = "the model's answer on the left and the file's on the right, the worst first"
            found.append(Section("Pictures", summary, drawings=self.task.drawings, rank=-1))
        if not self.layers:
            return found
        columns = ["Layer", "Error", "Tolerance", "Result", "Folded into it"]
        rows = [_row(layer, ", ".join(layer.folded)) for layer in self.layers]
        first = next((i for i, layer in enumerate(self.layers) if not layer.passed), None)
        if first is None or self.passed:
            within = sum(layer.passed for layer in self.layers)
            layers = Section("Layers", f"{within} of {len(rows)} within tolerance")
        else:
            summary = f"the first that differs is {self.layers[first].name}"
            layers = Section(
                "Layers", summary, "bad", columns, rows[max(first - 2, 0) : first + 3], whole=True
            )
        layers.plotted, layers.rank = self.layers + self.outputs, 0
        return [*found, layers, Section("All layers", "", "", columns, rows, detail=True, rank=0)]


def lead(subject: str, parity: ParityReport | None, status: str = "") -> list[Section]:
    """`status` stands in for parity's own, where another step has failed."""
    first = verdict(subject, status or (parity.status if parity else "not checked"))
    if parity and parity.task:
        return [first, task_scores(parity.task), *task_figures(parity.accuracy, [])]
    return [first, *(task_figures(parity.accuracy, parity.outputs) if parity else [])]


def _row(result: Comparison, *more: str) -> Row:
    error = result.problem if result.error is None else f"{result.error:.1e}"
    word, tone = ("ok", "") if result.passed else ("differs", "bad")
    return Row([result.name, error, f"{result.tolerance:.1e}", word, *more], tone)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"


def _cosine(cosine: float | None) -> str:
    return "" if cosine is None else f"{cosine:.6f}"
