"""Bad input, told with its cause and its fix. The command line exits with 2 on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class ExportError(Exception):
    """Bad input or a missing component. The message names the cause and the fix.

    `report` describes what was written before the error, if anything was.
    """

    def __init__(self, *message: object, report: Any = None) -> None:
        super().__init__(*message)
        self.report = report


@contextmanager
def explained(what: str, fix: str = "") -> Iterator[None]:
    """Turns a failure in code that is not ours into a short ExportError."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        raise ExportError(f"{what}: {summary(error)} {fix}".strip()) from error


def summary(error: BaseException, most: int = 400) -> str:
    """The error's type and first line, as a sentence."""
    first_line = str(error).strip().partition("\n")[0][:most]
    return f"{type(error).__name__}: {first_line}".rstrip(":. ") + "."


def listing(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ExportError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
