"""`trainops doctor`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def doctor(
    build: Annotated[
        bool,
        typer.Option(
            "--build",
            help="Compile the CUDA extension now, and exit 2 if that fails. Without a GPU, as in "
            "a container build, set TORCH_CUDA_ARCH_LIST (for example to 9.0).",
        ),
    ] = False,
) -> None:
    """Show which components work here, and how to get the others."""
    from ..commands._doctor import examine

    findings = list(examine(build))
    table = Table("", "", Column(overflow="fold"), box=None, show_header=False)
    for finding in findings:
        state = Text("ok", "green") if finding.works else Text("missing", "yellow")
        table.add_row(finding.component, state, Text(finding.detail))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
    if build and not all(f.works for f in findings if f.component.startswith("extension")):
        raise typer.Exit(2)
