"""The result of a benchmark. Each benchmark module has `run() -> list[Table]`."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Table:
    title: str  # with the unit
    method: str
    rows: list[dict[str, str | float | None]] = field(default_factory=list)  # None: not measured

    def grid(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns)]
        lines += [[_cell(row.get(column)) for column in columns] for row in self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def __str__(self) -> str:
        return f"## {self.title}\n\n{self.method}\n\n{self.grid()}\n"


class Result(NamedTuple):
    machine: dict[str, str]
    tables: list[Table]


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
