"""Runs a command's job: shows progress, prints and saves its report, and sets the exit code."""

import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import typer
from rich.console import Console

from ..core._errors import ExportError, summary
from ..core._files import check_outputs, tidy_on_sigterm
from ..core._progress import shown_on
from ..report import ParityError, ParityReport, Report, report_format
from ..report._terminal import text


def run(
    job: Callable[[], Report],
    report_paths: Sequence[Path] | None = None,
    must_run: bool = False,
    inputs: Sequence[object] = (),
    outputs: Sequence[Path | None] = (),
) -> None:
    """`job` raises ParityError for exit 1, and ExportError for exit 2.

    With `must_run`, an artifact that this machine could not run is exit 2 as well. No report or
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
            if must_run and isinstance(report, ParityReport) and not report.passed:
                exit_code = 2
        except ParityError as failure:
            report, exit_code = failure.report, 1
        output = Console()
        (output if output.is_terminal else Console(width=160)).print(report)
        for path in report_paths or ():
            report.save(path)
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
