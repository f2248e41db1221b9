"""Reads what torch.save wrote, in either format. torch.load itself checks no checksum."""

import contextlib
import os
import pickle
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from . import _pickles
from ._pickles import UntrustedError

_ZIP, _PICKLE = b"PK\x03\x04", pickle.PROTO
_BLOCK_BYTES = 1 << 24


class DamagedCheckpointError(ValueError):
    """A checkpoint is there, but a part of it is missing or has changed."""


@contextlib.contextmanager
def as_damage(problem: str) -> Iterator[None]:
    """Any error can come of bad bytes, but for those that are about the reader."""
    try:
        yield
    except (UntrustedError, DamagedCheckpointError, PermissionError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise DamagedCheckpointError(f"{problem} ({cause}).") from error


def check_checksums(file: IO[bytes] | Path) -> None:
    with zipfile.ZipFile(file) as archive:
        # torch writes zeros after set_crc32_options(False).
        for record in (record for record in archive.infolist() if record.CRC):
            with archive.open(record) as stream:
                while stream.read(_BLOCK_BYTES):
                    pass


def unpickle(file: IO[bytes] | Path, trusted: bool, **options: Any) -> Any:
    """torch.load, which runs no code unless the file is `trusted`."""
    if trusted:
        return torch.load(file, weights_only=False, **options)
    if os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true"):
        return torch.load(file, weights_only=True, **options)  # torch then takes no other unpickler
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.load(file, pickle_module=_pickles, weights_only=False, **options)


def read_file(path: Path, *, trusted: bool = False, mapped: bool = False) -> Any:
    """Its content, on the CPU. A `mapped` file is read only where used, and so not checked."""
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    with as_damage(f"{path} is cut short or damaged, or torch.save did not write it"):
        is_zip = start.startswith(_ZIP)
        if is_zip and not mapped:
            check_checksums(path)
        if not trusted:
            _refuse_formats_with_code(path, start)
        return unpickle(path, trusted, map_location="cpu", mmap=mapped and is_zip)


def _refuse_formats_with_code(path: Path, start: bytes) -> None:
    """torch.load opens these two without the unpickler."""
    if start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise UntrustedError("a TorchScript program")
        return
    with contextlib.suppress(tarfile.TarError), tarfile.open(path, "r:"):
        raise UntrustedError("a tar archive")
    if not start.startswith(_PICKLE):
        raise pickle.UnpicklingError("it is neither a zip file nor a pickle")
