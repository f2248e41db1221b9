"""Checks on paths, and writes that never damage an existing file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._errors import ExportError

PathLike = str | os.PathLike[str]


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
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ExportError(f"Cannot write {path}: {folder} is not a folder that you may write to.")
    return path


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yields a path of the same name in a scratch folder beside `path`.

    If the block succeeds, what it wrote there moves into place, `path` itself last.
    If it raises, nothing changes.
    """
    path = check_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trainops-", dir=path.parent) as folder:
            yield Path(folder, path.name)
            for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
                written.replace(path.parent / written.name)
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: PathLike, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
