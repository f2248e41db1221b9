"""Reports for the terminal. Every name goes through `text`, so none is read as markup."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ._base import Report
from ._sections import Section, printable, sections

_STYLES = {"": "", "good": "green", "bad": "red", "warn": "yellow"}
_ROUTINE_ROWS = 8


def text(content: str, tone: str = "") -> Text:
    return Text(printable(content), _STYLES[tone])


def render(report: Report) -> Group:
    parts: list[RenderableType] = []
    for section in (section for section in sections(report) if not section.detail):
        title = Text(f"{section.title}: ", "bold")
        parts.append(Text.assemble(title, text(section.summary, section.tone)))
        for note in section.notes:
            parts += [text(line, "warn") for line in f"Note: {note}".split("\n")]
        if section.rows:
            parts.append(_table(section))
    return Group(*parts)


def _table(section: Section) -> Table:
    used = [i for i in range(len(section.columns)) if any(row.cells[i] for row in section.rows)]
    table = Table(*(Column(section.columns[i], overflow="fold") for i in used), box=box.SIMPLE_HEAD)
    routine = 0
    for row in section.rows:
        routine += row.routine
        if not row.routine or routine <= _ROUTINE_ROWS:
            table.add_row(*(text(row.cells[i], row.tone) for i in used))
    if routine > _ROUTINE_ROWS:
        table.add_row(f"and {routine - _ROUTINE_ROWS} more: see --report", style="dim")
    return table
