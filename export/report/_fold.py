"""What became of each batch norm. A stored format."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ._base import Report
from ._parity import ParityReport, lead
from ._sections import Row, Section, count_text, size_text
from ._verdict import costs


@dataclass
class BatchNormFate:
    """Whether one batch norm was folded, and into what or why not."""

    name: str
    kind: Literal["batch norm", "scale and shift"]  # the second: a chain of Mul and Add
    action: Literal["folded", "kept", "plugin"]
    into: list[str] = field(default_factory=list)
    reason: str = ""  # why it was kept
    copied_bytes: int = 0  # of weights that other nodes share


@dataclass
class MergedBranches:
    """Parallel convs that became one, as in RepVGG."""

    into: str
    branches: list[str]
    copied_bytes: int = 0


@dataclass(repr=False)
class FoldReport(Report):
    """What `fold` returns."""

    path: str
    batch_norms: list[BatchNormFate]
    merges: list[MergedBranches]
    weight_bytes_before: int
    weight_bytes_after: int
    parity: ParityReport | None = None
    notes: list[str] = field(default_factory=list)
    bytes: int | None = None  # of the file that `fold` wrote

    @property
    def folded(self) -> list[BatchNormFate]:
        return [fate for fate in self.batch_norms if fate.action == "folded"]

    @property
    def kept(self) -> list[BatchNormFate]:
        return [fate for fate in self.batch_norms if fate.action == "kept"]

    @property
    def passed(self) -> bool:
        return self.parity is not None and self.parity.passed

    def _lead(self) -> list[Section]:
        return lead(self.path, self.parity) + costs(self.bytes, None, None)

    def _sections(self) -> list[Section]:
        return self._own_sections() + (self.parity._sections() if self.parity else [])

    def _own_sections(self, counted_as: str = "") -> list[Section]:
        counts = Counter(fate.action for fate in self.batch_norms)
        summary = f"{counts['folded']} folded, {counts['kept']} kept"
        if counts["plugin"]:
            summary += f", {counts['plugin']} as plugins"
        before, after = map(size_text, (self.weight_bytes_before, self.weight_bytes_after))
        rows = []
        for fate in self.batch_norms:
            name = fate.name if fate.kind == "batch norm" else f"{fate.name} ({fate.kind})"
            detail = f"into {', '.join(fate.into)}" if fate.into else fate.reason
            cells = [name, fate.action, detail + _copied(fate.copied_bytes)]
            rows.append(Row(cells, "warn" if fate.action == "kept" else ""))
        summary += f"; weights {before} -> {after}{counted_as}"
        found = [
            Section("Batch norms", summary, "", ["Layer", "Result", "Detail"], rows, self.notes)
        ]
        if self.merges:
            rows = [
                Row([m.into, " + ".join(m.branches) + _copied(m.copied_bytes)]) for m in self.merges
            ]
            summary = f"{count_text(len(rows), 'sum')} merged into one conv each"
            found.append(Section("Branches", summary, "", ["Into", "Branches"], rows))
        return found


def _copied(size: int) -> str:
    return f" (shared weights: {size_text(size)} copied)" if size else ""
