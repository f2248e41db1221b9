"""A folder holds one whole checkpoint at every moment, whoever writes or dies. No lock is needed.

The index names one subfolder of data. A save makes a ticket before its subfolder, and publishes by
renaming that ticket to the index. To delete a subfolder, first take its ticket away, after which it
can never be published, and then see that the index does not name it.
"""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...storage._distributed import INDEX
from ...storage._files import DamagedCheckpointError

_DATA = re.compile(r"data-[0-9a-f]{32}")
_TICKET, _REVOKED = ".saving", ".discarded"
# A URL, also after Path() has halved its slashes; a drive; a variable that is not set; quotes.
_NOT_A_PATH = re.compile(r"""^[A-Za-z][\w+.-]*:[/\\]|\$\{?[A-Za-z_]|^[~"'\s]|\s$|^$""")


def as_folder(given: str | os.PathLike[str]) -> Path:
    """Where a person means by it, with `~` and variables expanded."""
    text = os.fspath(given)
    if text.startswith("file:/") and (url := urlsplit(text)).netloc in ("", "localhost"):
        return Path(unquote(url.path))
    expanded = os.path.expanduser(os.path.expandvars(text))
    if _NOT_A_PATH.search(expanded) and not (expanded and os.path.isdir(expanded)):
        raise ValueError(
            f"{text!r} is not a folder on this machine: it is empty, or has a URL's scheme, a "
            "drive, an unset variable, an unknown user, or quotes or spaces around it. Give a "
            "plain path, and mount remote storage."
        )
    folder = Path(expanded)
    if expanded != text and (Path(text) / INDEX).exists() and not (folder / INDEX).exists():
        raise ValueError(
            f"{text} now means {folder}, but an earlier trainops saved to {Path(text).absolute()}. "
            "Move that folder."
        )
    return folder


def has_checkpoint(folder: Path) -> bool:
    """False only if no save has ever completed there."""
    if folder.is_file() or any(
        p.is_symlink() and not p.exists() for p in (folder, *folder.parents)
    ):
        raise ValueError(f"{folder} is a file or a broken link. Name the checkpoint's folder.")
    names = os.listdir(folder) if folder.exists() else []
    complete = [
        name
        for name in filter(_DATA.fullmatch, names)
        if not any((folder / f"{name}{mark}").exists() for mark in (_TICKET, _REVOKED))
    ]
    if os.path.lexists(folder / INDEX):
        return True
    if any((folder / name).exists() for name in complete):
        raise DamagedCheckpointError(
            f"the checkpoint in {folder} is damaged: its index, the hidden file {INDEX}, is "
            "missing. Copy the whole folder again, or delete it to start afresh."
        )
    return False


def begin(folder: Path) -> str:
    """The name of a new subfolder for data."""
    name = f"data-{uuid.uuid4().hex}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}{_TICKET}").touch()
    (folder / name).mkdir()
    return name


def is_pending(folder: Path, name: str) -> bool:
    for each in *reversed(folder.parents), folder:
        with contextlib.suppress(OSError):
            os.scandir(each).close()  # NFS then forgets that a name was missing a moment ago
    return (folder / f"{name}{_TICKET}").exists()


def publish(folder: Path, name: str, index: bytes) -> None:
    """Raises FileNotFoundError if the ticket has been taken away."""
    with (ticket := folder / f"{name}{_TICKET}").open("r+b") as file:
        file.write(index)
        file.flush()
        os.fsync(file.fileno())
    _flush(folder / name)
    ticket.replace(folder / INDEX)
    _flush(folder)
    for other in {match[0] for entry in os.listdir(folder) if (match := _DATA.match(entry))}:
        discard(folder, other)


def discard(folder: Path, name: str) -> None:
    """Deletes a subfolder of data, unless it is the checkpoint. The next save tries again."""
    revoked = folder / f"{name}{_REVOKED}"
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"{name}{_TICKET}").replace(revoked)
        index = folder / INDEX
        if not (os.path.lexists(index) and name.encode() in index.read_bytes()):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder / name)
        revoked.unlink(missing_ok=True)


def _flush(folder: Path) -> None:
    """So that its entries outlast a loss of power. Not every file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
