"""What every report can do: print itself, and go to and from versioned JSON."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from rich.console import Console, Group

from ..core._errors import ExportError, explained
from ..core._files import PathLike, existing_file, write_text
from ._html import page
from ._sections import Section
from ._terminal import render

VERSION = 1


@dataclasses.dataclass(repr=False)
class Report:
    def to_dict(self) -> dict[str, Any]:
        return {"format": type(self).__name__, "version": VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        return page(self._subject(), self._sections())

    def save(self, path: PathLike) -> None:
        """Writes JSON or a self-contained HTML page, by the path's ending."""
        write_text(path, self.to_json() if report_format(path) == "json" else self.to_html())

    def _subject(self) -> str:
        return getattr(self, "path", None) or getattr(self, "artifact", "")

    def _sections(self) -> list[Section]:
        raise TypeError(f"{type(self).__name__} has no layout")

    def __rich__(self) -> Group:
        return render(self._sections())

    def __repr__(self) -> str:
        # So wide that no path or message is broken up, which would hide it from a search.
        console = Console(width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


class ParityError(AssertionError):
    """The result does not compute what its source does. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def report_format(path: PathLike) -> str:
    ending = Path(path).suffix.lower()
    if ending not in (".json", ".html", ".htm"):
        raise ExportError(f"A report's name must end in .json or .html, unlike {path}.")
    return ending[1:]


def load_report(path: PathLike) -> Report:
    """Reads a JSON report that this or an earlier release saved."""
    path = existing_file(path, "report")
    with explained(f"{path} is not a trainops report"):
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["version"] > VERSION:
            raise ExportError(f"A newer trainops wrote {path}. Upgrade trainops to read it.")
        kinds = {kind.__name__: kind for kind in Report.__subclasses__()}
        return _restore(kinds[stored["format"]], stored)


def _restore(kind: Any, stored: Any) -> Any:
    if stored is None:
        return None
    if isinstance(kind, types.UnionType):
        return _restore(typing.get_args(kind)[0], stored)
    if typing.get_origin(kind) is list:
        return [_restore(typing.get_args(kind)[0], item) for item in stored]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _restore(hints[key], stored[key]) for key in hints if key in stored})
    return stored
