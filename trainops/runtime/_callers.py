"""Who called us, for errors that depend on which library is at work."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, FrameType]]:
    """The module and frame of each running call, from the innermost outwards."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back
