"""What a way to capture returns, and how it tells why it could not."""

import contextlib
import io
import logging
import re
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ..core._errors import ExportError, summary
from ..report import Condition

_TORCH, _OURS = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_MACHINERY = re.compile(r"[/\\](onnxscript|onnx_ir|sympy|_pytest|pluggy|typer|click)[/\\]")


@dataclass
class Captured:
    graph: ir.Model
    route: str
    assumptions: list[Condition] = field(default_factory=list)  # which may or may not matter
    notes: list[str] = field(default_factory=list)
    blind_at: str = ""  # where Python read a size, if `assumptions` may lack what came of it


def is_models_code(file: str) -> bool:
    is_python = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    is_ours = file.startswith((f"{_TORCH}/", f"{_TORCH}\\", f"{_OURS}/", f"{_OURS}\\"))
    return file.endswith(".py") and not (is_python or is_ours or _MACHINERY.search(file))


def place_text(file: str, line: int | None, whole: bool = True) -> str:
    """What goes into a file holds no folder of this machine."""
    return f"{file if whole else Path(file).name}:{line}"


def place_in(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that is the model's own."""
    found = [frame for frame in frames if is_models_code(frame.filename)]
    return place_text(found[-1].filename, found[-1].lineno) if found else ""


def place_of(error: BaseException, graph: torch.fx.Graph | None = None) -> str:
    """Where the model's code raised it, or else where the operator that it quotes came from."""
    text, named = str(error), re.findall(r"%(\w+) ", str(error))[:1]
    for node in graph.nodes if graph else ():
        text += node.meta.get("stack_trace") or "" if node.name in named else ""
    quoted = re.findall(r'File "([^"]+)", line (\d+)', text)
    frames = [traceback.FrameSummary(file, int(line), "") for file, line in quoted]
    return place_in(traceback.extract_tb(error.__traceback__)) or place_in(frames)


@contextlib.contextmanager
def explained_briefly(what: str, graph: torch.fx.Graph | None = None) -> Iterator[None]:
    """The exporters wrap the cause in pages of general advice."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        cause: Any = error
        place = place_of(error, graph)
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
            place = place_of(cause, graph) or place
        raise ExportError(f"{what}{place and ' at '}{place}: {summary(cause, 200)}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
