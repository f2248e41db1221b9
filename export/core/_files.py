"""Checks on paths, and writes that never damage an existing file."""

import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ._errors import ExportError

PathLike = str | os.PathLike[str]
_lasting: weakref.WeakSet[Any] = weakref.WeakSet()


def existing_file(path: PathLike, what: str) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ExportError(f"The {what} {path} {problem}.")
    if path.stat().st_size == 0:
        raise ExportError(f"The {what} {path} is empty. Save or copy it again.")
    return path


def check_writable(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise ExportError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    folder = next(folder for folder in path.resolve().parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ExportError(f"Cannot write {path}: {folder} is not a folder that you may write to.")
    return path


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[Any] = ()) -> None:
    """Each output can be written, and is neither an input nor another output."""
    given = (Path(path).expanduser() for path in inputs if isinstance(path, str | os.PathLike))
    sources = [path for path in given if path.exists()]
    folders = [path.parent if path.name.endswith(".index.json") else path for path in sources]
    sources += [file for folder in folders if folder.is_dir() for file in _stored_in(folder)]
    seen = set()
    for path in (check_writable(path) for path in outputs if path is not None):
        if path.exists() and any(path.samefile(source) for source in sources):
            raise ExportError(f"{path} is an input. Choose another name for the output.")
        if path.resolve() in seen:
            raise ExportError(f"Two outputs would be written to {path}. Choose another name.")
        seen.add(path.resolve())


def _stored_in(folder: Path) -> Iterator[Path]:
    """What a checkpoint's or a model's folder holds. An earlier export may lie beside it."""
    for pattern in (
        "*.safetensors",
        "*.bin",
        "*config.json",
        "*.index.json",
        "*.distcp",
        ".metadata",
    ):
        yield from folder.glob(pattern)


class _Terminated(BaseException):
    pass


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """Unwinds the block before the process ends, unless the program handles the signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, frame: Any) -> None:
        received.append(number)
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            for folder in list(_lasting):
                folder.cleanup()
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tidy_on_sigterm(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def lasting_folder() -> tempfile.TemporaryDirectory[str]:
    """A scratch folder that lives as long as the object."""
    _lasting.add(folder := tempfile.TemporaryDirectory(prefix="trainops-"))
    return folder


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yields a path of the same name in a scratch folder beside `path`.

    If the block succeeds, what it wrote there moves into place, `path` itself last. A file that
    is replaced keeps its mode, and a link stays a link. If the block raises, nothing changes.
    """
    path = check_writable(path)
    try:
        with tidy_on_sigterm(), ExitStack() as stack:

            def scratch_beside(target: Path) -> Path:
                target.parent.mkdir(parents=True, exist_ok=True)
                folder = tempfile.TemporaryDirectory(prefix=".trainops-", dir=target.parent)
                return Path(stack.enter_context(folder), target.name)

            yield (draft := scratch_beside(path))
            moves = []
            for written in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
                target = check_writable(path.with_name(written.name)).resolve()
                if target.parent != path.parent.resolve():  # which may be on another disk
                    written = Path(shutil.move(written, scratch_beside(target)))
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, written)
                moves.append((written, target))
            for written, target in moves:
                written.replace(target)
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: PathLike, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
