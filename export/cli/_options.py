"""The single options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..core._errors import ExportError
from ..engine._record import record_path

Triton = Annotated[Path | None, Option(metavar="DIR", help="Also write a Triton model repository.")]
Tolerance = Annotated[
    float | None, Option(help="The largest error allowed in an output, over its largest value.")
]
Verify = Annotated[bool, Option("--verify/--no-verify", help="Check parity before writing.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Reports = Annotated[
    list[Path] | None,
    Option("--report", metavar="FILE", help="Save the report as .json or .html. Repeats."),
]
Metric = Annotated[
    str | None,
    Option(metavar="NAME", help="The task's figure: top1, map, miou, cosine or FILE.py:FUNCTION."),
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Print every row of the report.")]


def file_of(metric: str | None) -> str | None:
    return (metric and metric.rpartition(":")[0]) or None


def record_of(engine: Path | None) -> Path | None:
    return record_path(engine) if engine and engine.name else None


def unless_replaced(source: Path, output: Path) -> Path | None:
    """The output may replace the source, but no report may replace either."""
    return None if source.resolve() == output.resolve() else source


def numbers(flag: str, text: str | None, kind: Callable[[str], Any]) -> list[Any] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in text.strip("[]() ").replace(",", " ").split() or [""]]
    except ValueError:
        raise ExportError(f"{flag} takes numbers with commas between, not {text!r}.") from None
