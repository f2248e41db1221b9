"""What was quantised, and at what cost. A stored format."""

from dataclasses import dataclass, field

from ._base import Report
from ._fold import FoldReport
from ._parity import ParityReport, lead
from ._sections import Bar, Row, Section, count_text
from ._types import KeptInFp32, Latency
from ._verdict import costs

_SHOWN = 10


@dataclass
class QuantisedLayer:
    """A layer that could be quantised. If it has a `reason`, it stayed in floats.

    `share` is that of all multiply-adds. `harm` is the noise over signal in the outputs if this
    layer alone is quantised, to first order.
    """

    name: str
    op: str
    share: float
    harm: float | None
    reason: str = ""


@dataclass
class Budget:
    """In points, on samples that chose no range, weight or layer.

    On fresh samples the drop is at most `bound`, with 95% confidence. Earlier releases have none.
    """

    max_drop: float
    measure: str  # "top-1", "agreement", "the outputs' variance", or a metric's name
    drop: float
    standard_error: float
    samples: int
    bound: float | None = None

    @property
    def spent(self) -> float:
        """The share of the budget that the drop may take."""
        return (self.drop if self.bound is None else self.bound) / self.max_drop

    @property
    def holds(self) -> bool:
        return self.spent <= 1


@dataclass
class Quantisation:
    """What was quantised. `layers` has the most harmful first.

    `harm_is_measured` is false only in the reports of earlier releases.
    """

    precision: str
    target: str
    float_precision: str
    calibration_samples: int
    equalised: int  # activations
    layers: list[QuantisedLayer]
    budget: Budget | None = None
    harm_is_measured: bool = False  # at the model's output, and not estimated at the layer's
    tuned_blocks: int = 0
    is_slower: bool = False  # than fp32, on the CPU that it is for, and that was not allowed

    @property
    def share(self) -> float:
        """Of the multiply-adds, those that are quantised."""
        return sum(layer.share for layer in self.layers if not layer.reason)

    @property
    def failure(self) -> str:
        """The verdict, if this step has failed."""
        if self.budget and not self.budget.holds:
            return "failed"
        return "slower than fp32" if self.is_slower else ""

    def _sections(self) -> list[Section]:
        quantised = sum(not layer.reason for layer in self.layers)
        summary = (
            f"{self.precision} for {self.target} in {quantised} of {len(self.layers)} layers, "
            f"{self.share:.1%} of the multiply-adds, and the rest in {self.float_precision}; "
            f"calibrated on {count_text(self.calibration_samples, 'sample')}; "
            f"{count_text(self.equalised, 'activation')} equalised"
        )
        summary += f"; {count_text(self.tuned_blocks, 'block')} tuned" * bool(self.tuned_blocks)
        found = [Section("Quantisation", summary)]
        if budget := self.budget:
            most = "" if budget.bound is None else f", at most {budget.bound:.3g}"
            summary = (
                f"{'holds' if budget.holds else 'cannot hold'}: {budget.measure} drops by "
                f"{budget.drop:.3g} points (standard error {budget.standard_error:.2g}{most}) of "
                f"{budget.max_drop:g} allowed, on {count_text(budget.samples, 'unseen sample')}"
            )
            found.append(Section("Budget", summary, "good" if budget.holds else "bad"))
        where = "the layer's own output"
        if self.harm_is_measured:
            where = "the model's output, with that layer alone"
        columns = ["Layer", "Operator", "Harm", "Multiply-adds", "Why it is in floats"]
        rows = [self._row(layer) for layer in self.layers]
        shown = [row for index, row in enumerate(rows) if index < _SHOWN or row.tone][: 3 * _SHOWN]
        bars = [Bar(x.name, x.harm, f"{x.harm:.2%}") for x in self.layers[: 2 * _SHOWN] if x.harm]
        found.append(
            Section("Harm", f"noise over signal in {where}", "", columns, shown, bars=bars)
        )
        return [*found, Section("Harm of all layers", "", "", columns, rows, detail=True)]

    def _row(self, layer: QuantisedLayer) -> Row:
        harm = "" if layer.harm is None else f"{layer.harm:.2%}"
        cells = [layer.name, layer.op, harm, f"{layer.share:.1%}", layer.reason]
        return Row(cells, "warn" if layer.reason else "")


@dataclass(repr=False)
class QuantizeReport(Report):
    """What `quantize` returns."""

    path: str
    folding: FoldReport
    quantisation: Quantisation | None = None  # none for a file that had Q/DQ nodes already
    kept_in_fp32: list[KeptInFp32] = field(default_factory=list)
    parity: ParityReport | None = None
    notes: list[str] = field(default_factory=list)
    bytes: int | None = None
    latency: Latency | None = None  # on this CPU

    @property
    def passed(self) -> bool:
        return self.parity is not None and self.parity.passed

    def _lead(self) -> list[Section]:
        found = lead(self.path, self.parity, self.quantisation.failure if self.quantisation else "")
        fp32_size = self.folding.weight_bytes_after if self.quantisation else None
        return found + costs(self.bytes, fp32_size, self.latency)

    def _sections(self) -> list[Section]:
        found = [Section("File", self.path, notes=self.notes)]
        found += self.folding._own_sections(" before quantising")
        found += self.quantisation._sections() if self.quantisation else []
        if self.kept_in_fp32:
            found.append(precision_section("fp16", self.kept_in_fp32))
        return found + (
            self.parity._sections() if self.parity else [Section("Parity", "not checked", "warn")]
        )


def precision_section(precision: str, kept: list[KeptInFp32]) -> Section:
    rows = [Row([node.name, node.op, node.reason], "warn") for node in kept]
    summary = f"{precision}, with {count_text(len(rows), 'node')} kept in fp32"
    return Section("Precision", summary, "", ["Layer", "Operator", "Why"], rows)
