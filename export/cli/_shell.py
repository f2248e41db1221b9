"""Runs a command's job: shows progress, prints and saves its report, and sets the exit code."""

import os
import shlex
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import typer
from rich.console import Console

from ..core._errors import ExportError, summary
from ..core._files import check_outputs, tidy_on_sigterm
from ..core._progress import shown_on
from ..report import ParityError, Report, report_format
from ..report._terminal import text

_EXITS = {"passed": 0, "failed": 1, "inconclusive": 1}  # else this machine could not run it


def run(
    job: Callable[[], Report],
    report_paths: Sequence[Path] | None = None,
    verbose: bool = False,
    must_run: bool = False,
    inputs: Sequence[object] = (),
    outputs: Sequence[Path | None] = (),
) -> None:
    """`job` raises ParityError for exit 1, and ExportError for exit 2.

    With `must_run`, a report that is returned must have passed too. No report or
    other output may replace one of the `inputs`.
    """
    errors, exit_code = Console(stderr=True, soft_wrap=True), 0
    try:
        for path in report_paths or ():
            report_format(path)
        check_outputs([*outputs, *(report_paths or ())], inputs)
        try:
            with tidy_on_sigterm(), shown_on(errors):
                report = job()
            if must_run:
                exit_code = _EXITS.get(getattr(report, "parity", report).status, 2)  # type: ignore[union-attr]
        except ParityError as failure:
            report, exit_code = failure.report, 1
        except ExportError as failure:
            if failure.report is not None:
                _show(failure.report, report_paths or (), verbose)
            raise
        _show(report, report_paths or (), verbose)
    except Exception as error:  # exit 1, Python's own choice, would mean that parity failed
        message = str(error)
        if os.environ.get("TRAINOPS_DEBUG") == "1":
            traceback.print_exc()
        elif not isinstance(error, ExportError):
            message = f"{summary(error)} Set TRAINOPS_DEBUG=1 to see where."
        for line in f"Error: {message}".splitlines():
            errors.print(text(line, "bad"))
        exit_code = 2
    raise typer.Exit(exit_code)


def _show(report: Report, paths: Sequence[Path], verbose: bool) -> None:
    report.command, output = shlex.join(["trainops", *sys.argv[1:]]), Console()
    (output if output.is_terminal else Console(width=160)).print(report.rendered(verbose))
    for path in paths:
        report.save(path)
