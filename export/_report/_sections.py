"""What a report says, once for both the terminal and the page."""

from collections import Counter
from dataclasses import dataclass, field

from ._base import Report
from ._engine import EngineReport
from ._export import ExportReport
from ._types import Comparison, FoldReport, ParityReport

_TONES = {"passed": "good", "failed": "bad"}


@dataclass
class Row:
    cells: list[str]
    tone: str = ""  # "good", "bad" or "warn"


@dataclass
class Section:
    title: str
    summary: str
    tone: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plotted: list[Comparison] = field(default_factory=list)
    detail: bool = False  # left out of the terminal, and folded away on the page
    rank: int = 1  # the page puts the verdict before the long lists

    def __post_init__(self) -> None:
        used = [i for i in range(len(self.columns)) if any(row.cells[i] for row in self.rows)]
        self.columns = [self.columns[i] for i in used]
        self.rows = [Row([row.cells[i] for i in used], row.tone) for row in self.rows]


def sections(report: Report) -> list[Section]:
    match report:
        case ExportReport():
            return _export(report)
        case FoldReport():
            return _folding(report) + (_parity(report.parity) if report.parity else [])
        case EngineReport():
            return _engine(report)
        case ParityReport():
            return _parity(report)
    raise TypeError(f"{type(report).__name__} has no layout")


def _export(report: ExportReport) -> list[Section]:
    interface = " -> ".join(", ".join(map(str, side)) for side in (report.inputs, report.outputs))
    found = [
        Section("Export", f"{report.path}, {report.precision}: {interface}", notes=report.notes)
    ]
    found += _folding(report.folding)
    if report.precision != "fp32":
        rows = [Row([node.name, node.op, node.reason], "warn") for node in report.kept_in_fp32]
        summary = f"{report.precision}, with {_count(len(rows), 'node')} kept in fp32"
        found.append(Section("Precision", summary, "", ["Layer", "Operator", "Why"], rows))
    found += _parity(report.parity) if report.parity else [Section("Parity", "not checked", "warn")]
    return found + (_engine(report.engine) if report.engine else [])


def _engine(report: EngineReport) -> list[Section]:
    facts = report.facts()
    summary, tone = facts.pop("Engine"), _TONES.get(report.status, "warn")
    rows = [Row([name, fact]) for name, fact in facts.items()]
    engine = Section("Engine", summary, tone, ["Setting", "Value"], rows, report.notes)
    return [engine, *(_parity(report.parity) if report.parity else [])]


def _folding(report: FoldReport) -> list[Section]:
    counts = Counter(fate.action for fate in report.batch_norms)
    summary = f"{counts['folded']} folded, {counts['kept']} kept"
    if counts["plugin"]:
        summary += f", {counts['plugin']} as plugins"
    before, after = map(_size, (report.weight_bytes_before, report.weight_bytes_after))
    rows = []
    for fate in report.batch_norms:
        name = fate.name if fate.kind == "batch norm" else f"{fate.name} ({fate.kind})"
        detail = f"into {', '.join(fate.into)}" if fate.into else fate.reason
        cells = [name, fate.action, detail + _copied(fate.copied_bytes)]
        rows.append(Row(cells, "warn" if fate.action == "kept" else ""))
    summary += f"; weights {before} -> {after}"
    found = [Section("Batch norms", summary, "", ["Layer", "Result", "Detail"], rows, report.notes)]
    if report.merges:
        rows = [
            Row([m.into, " + ".join(m.branches) + _copied(m.copied_bytes)]) for m in report.merges
        ]
        summary = f"{_count(len(rows), 'sum')} merged into one conv each"
        found.append(Section("Branches", summary, "", ["Into", "Branches"], rows))
    return found


def _parity(report: ParityReport) -> list[Section]:
    summary = f"{report.status} on {report.backend}"
    if report.outputs or report.layers:
        summary += f" in {report.precision}, against {report.reference}"
        summary += f", on {_count(report.samples, 'sample')} ({'; '.join(report.input_shapes)})"
    tone = _TONES.get(report.status, "warn")
    columns = ["Output", "Error", "Tolerance", "Result", "Top-1 agreement"]
    rows = [_row(output, _percent(output.top1_agreement)) for output in report.outputs]
    found = [Section("Parity", summary, tone, columns, rows, report.notes, rank=0)]
    if not report.layers:
        return found
    columns = ["Layer", "Error", "Tolerance", "Result", "Folded into it"]
    rows = [_row(layer, ", ".join(layer.folded)) for layer in report.layers]
    first = next((i for i, layer in enumerate(report.layers) if not layer.passed), None)
    if first is None or report.passed:
        within = sum(layer.passed for layer in report.layers)
        layers = Section("Layers", f"{within} of {len(rows)} within tolerance")
    else:
        summary = f"the first that differs is {report.layers[first].name}"
        layers = Section("Layers", summary, "bad", columns, rows[max(first - 2, 0) : first + 3])
    layers.plotted, layers.rank = report.layers + report.outputs, 0
    return [*found, layers, Section("All layers", "", "", columns, rows, detail=True, rank=0)]


def _row(result: Comparison, last: str) -> Row:
    error = result.problem if result.error is None else f"{result.error:.1e}"
    verdict, tone = ("ok", "") if result.passed else ("differs", "bad")
    return Row([result.name, error, f"{result.tolerance:.1e}", verdict, last], tone)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"


def _copied(size: int) -> str:
    return f" (shared weights: {_size(size)} copied)" if size else ""


def printable(text: str) -> str:
    """Control characters, such as a terminal's escape codes, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
