"""What every report can do: print itself, and go to and from versioned JSON."""

import dataclasses
import functools
import importlib.metadata
import json
import platform
import types
import typing
from pathlib import Path
from typing import Any

from rich.console import Console, Group

from ..core._errors import ExportError, explained
from ..core._files import PathLike, existing_file, write_text
from ._html import page
from ._sections import Row, Section
from ._terminal import render

VERSION = 1
_PACKAGES = ("trainops", "torch", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu")


@functools.cache
def _installed() -> dict[str, str]:
    found = {n: x.version for n in _PACKAGES for x in importlib.metadata.distributions(name=n)}
    return found | {"Python": platform.python_version()}


@dataclasses.dataclass(repr=False)
class Report:
    _: dataclasses.KW_ONLY
    command: str = ""  # as it was typed, if it was
    versions: dict[str, str] = dataclasses.field(default_factory=lambda: dict(_installed()))

    def to_dict(self) -> dict[str, Any]:
        return {"format": type(self).__name__, "version": VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        return page(self._subject(), self._layout())

    def save(self, path: PathLike) -> None:
        """Writes JSON or a self-contained HTML page, by the path's ending."""
        write_text(path, self.to_json() if report_format(path) == "json" else self.to_html())

    def _subject(self) -> str:
        return getattr(self, "path", None) or getattr(self, "artifact", "")

    def _sections(self) -> list[Section]:
        raise TypeError(f"{type(self).__name__} has no layout")

    def _lead(self) -> list[Section]:
        return []

    def _layout(self) -> list[Section]:
        facts = {"Command": self.command, **self.versions}
        rows = [Row([name, fact]) for name, fact in facts.items() if fact]
        origin = Section("Made with", "", "", ["Part", "Version"], rows, detail=True, rank=2)
        return [*self._lead(), *self._sections(), origin]

    def rendered(self, verbose: bool = False) -> Group:
        """For a console of `rich`."""
        return render(self._layout(), verbose)

    def to_text(self, verbose: bool = False) -> str:
        """The verdict, a line for each part, and what needs a look. `verbose` adds every row."""
        # So wide that no path or message is broken up, which would hide it from a search.
        console = Console(width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self.rendered(verbose))
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    def __rich__(self) -> Group:
        return self.rendered()

    def __repr__(self) -> str:
        return self.to_text()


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
        stored = {"versions": {}} | stored  # earlier releases recorded none
        return kind(**{key: _restore(hints[key], stored[key]) for key in hints if key in stored})
    return stored
