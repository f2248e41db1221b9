"""Progress of long steps. Silent unless a caller, such as the command line, shows it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def shown_on(console: Console) -> Iterator[None]:
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), text, BarColumn(), TimeElapsedColumn()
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
    task = progress.add_task(description, total=None)
    try:
        yield lambda fraction: progress.update(task, total=1, completed=fraction)
    finally:
        progress.remove_task(task)
