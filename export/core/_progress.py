"""Progress of long steps. Silent unless a caller, such as the command line, shows it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

_QUIET_SECONDS = 10  # in a log, between two lines of one step
_display: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def shown_on(console: Console) -> Iterator[None]:
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), text, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        token = _display.set(progress)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def step(description: str) -> Iterator[Callable[[float], None]]:
    """Shows a step while it runs. Yields a function that takes the fraction done."""
    progress = _display.get()
    if progress is None:
        yield lambda fraction: None
        return
    if progress.disable:
        progress.console.print(f"{description}...", markup=False, highlight=False)
    task, spoke = progress.add_task(description, total=None), time.monotonic()

    def done(fraction: float) -> None:
        nonlocal spoke
        progress.update(task, total=1, completed=fraction)
        if progress.disable and time.monotonic() - spoke > _QUIET_SECONDS:
            spoke = time.monotonic()
            progress.console.print(f"{description}: {fraction:.0%}", markup=False, highlight=False)

    try:
        yield done
    finally:
        progress.remove_task(task)
