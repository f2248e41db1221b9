"""Reports for the terminal. Every name goes through `text`, so none is read as markup."""

from dataclasses import replace

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ._sections import Section, printable

_MOST_ROWS = 5
_STYLES = {"": "", "good": "green", "bad": "red", "warn": "yellow"}


def text(content: str, tone: str = "") -> Text:
    return Text(printable(content), _STYLES[tone])


def render(sections: list[Section], verbose: bool) -> Group:
    parts: list[RenderableType] = []
    for section in (section for section in sections if verbose or not section.detail):
        if section.drawings:
            continue
        title = Text(f"{section.title}: ", "bold")
        parts.append(Text.assemble(title, text(section.summary, section.tone)))
        for note in section.notes:
            parts += [text(line, "warn") for line in f"Note: {note}".split("\n")]
        toned = [row for row in section.rows if row.tone]
        if rows := section.rows if verbose or section.whole else toned[:_MOST_ROWS]:
            parts.append(_table(replace(section, rows=rows)))
        if len(toned) > len(rows):
            parts.append(text(f"  and {len(toned) - len(rows)} more, with --verbose"))
    return Group(*parts)


def _table(section: Section) -> Table:
    table = Table(*(Column(name, overflow="fold") for name in section.columns), box=box.SIMPLE_HEAD)
    for row in section.rows:
        table.add_row(*(text(cell, row.tone) for cell in row.cells))
    return table
