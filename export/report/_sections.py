"""What a report says, once for both the terminal and the page."""

from dataclasses import dataclass, field

from ._types import Comparison, Drawing

TONES = {"passed": "good", "failed": "bad", "slower than fp32": "bad", "larger than fp16": "bad"}


@dataclass
class Row:
    cells: list[str]
    tone: str = ""  # "good", "bad" or "warn"


@dataclass
class Bar:
    label: str
    value: float
    text: str


@dataclass
class Section:
    title: str
    summary: str
    tone: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plotted: list[Comparison] = field(default_factory=list)
    detail: bool = False  # in the terminal only if verbose, and folded away on the page
    whole: bool = False  # the terminal shows every row, and not only a few that have a tone
    rank: int = 1  # the page puts the verdict before the long lists
    bars: list[Bar] = field(default_factory=list)  # drawn on the page only
    drawings: list[Drawing] = field(default_factory=list)  # likewise

    def __post_init__(self) -> None:
        used = [i for i in range(len(self.columns)) if any(row.cells[i] for row in self.rows)]
        self.columns = [self.columns[i] for i in used]
        self.rows = [Row([row.cells[i] for i in used], row.tone) for row in self.rows]


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"


def printable(text: str) -> str:
    """Control characters, such as a terminal's escape codes, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
