"""Reads any part of a torch.distributed.checkpoint on one rank, with no exchange."""

import hashlib
import io
import math
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from . import _pickles
from ._files import DamagedCheckpointError, as_damage, check_checksums, unpickle

INDEX = ".metadata"
_SEAL, _SEAL_BYTES = b"sha256", 38
_MOST_OPEN_FILES = 256


def sealed(index: Any) -> bytes:
    """The index as torch pickles it, and after it a hash, which torch does not read."""
    return _with_seal(pickle.dumps(index))


def _with_seal(pickled: bytes) -> bytes:
    return pickled + hashlib.sha256(pickled).digest() + _SEAL


class DistributedFolder:
    """Files stay open once read, so that a writer who deletes them does no harm."""

    def __init__(self, directory: Path, trusted: bool = False, index: bytes | None = None) -> None:
        self.directory, self.trusted = directory, trusted
        self._files: dict[str, IO[bytes]] = {}
        with self._reading("its index"):
            self.index_bytes = (directory / INDEX).read_bytes() if index is None else index
            self.is_sealed = self.index_bytes.endswith(_SEAL)
            if self.is_sealed and self.index_bytes != _with_seal(self.index_bytes[:-_SEAL_BYTES]):
                raise ValueError("its hash is wrong")
            parsed = (pickle if trusted else _pickles).load(io.BytesIO(self.index_bytes))
            self.entries: dict[str, Any] = parsed.state_dict_metadata
            self.paths: dict[str, tuple[Any, ...]] = parsed.planner_data or {}
            self._places = {
                (at.fqn, tuple(at.offset or ())): place for at, place in parsed.storage_data.items()
            }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def is_replaced(self) -> bool:
        index = self.directory / INDEX
        return index.is_file() and index.read_bytes() != self.index_bytes

    def file_names(self) -> list[str]:
        return sorted({place.relative_path for place in self._places.values()})

    def is_tensor(self, key: str) -> bool:
        return hasattr(self.entries[key], "size")

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.entries[key].size)

    def dtype(self, key: str) -> torch.dtype:
        return self.entries[key].properties.dtype

    def value(self, key: str) -> Any:
        """What is stored as a pickle. Its tensors go to this process's GPU if they were on one."""
        with self._reading(key):
            return unpickle(self._record(self._places[key, ()]), self.trusted, map_location=_here)

    def tensor(self, key: str) -> Tensor:
        chunks = self._chunks(key)
        if len(chunks) == 1:
            return self._chunk(key, chunks[0])
        whole = torch.empty(self.shape(key), dtype=self.dtype(key), device="cpu")
        self.fill(whole, key, [0] * whole.dim())
        return whole

    def fill(self, part: Tensor, key: str, offsets: Iterable[int]) -> None:
        """With the box of the tensor that starts at `offsets`."""
        box = list(zip(offsets, part.shape, strict=True))
        for chunk in self._chunks(key):
            to, of = [], []
            for (start, size), first, length in zip(box, chunk.offsets, chunk.sizes, strict=True):
                low, high = max(start, first), min(start + size, first + length)
                to.append(slice(low - start, high - start))
                of.append(slice(low - first, high - first))
            if all(side.start < side.stop for side in to):
                part[tuple(to)] = self._chunk(key, chunk)[tuple(of)]

    def shards(self, key: str) -> Iterator[tuple[range, Any]]:
        """The rows of each saved shard, and a function that reads them."""
        for chunk in self._chunks(key):
            rows = range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0])
            yield rows, lambda chunk=chunk: self._chunk(key, chunk)

    def check_layout(self) -> None:
        """That every tensor is covered, and that every file is there in its full length."""
        for key in filter(self.is_tensor, self.entries):
            self._chunks(key)
        ends: dict[str, int] = {}
        for place in self._places.values():
            name = place.relative_path
            ends[name] = max(ends.get(name, 0), place.offset + place.length)
        for name, end in ends.items():
            with self._reading(name):
                if (self.directory / name).stat().st_size < end:
                    raise ValueError("it is cut short")

    def check_files(self, names: Iterable[str]) -> None:
        wanted = set(names)
        for (key, _), place in self._places.items():
            if place.relative_path in wanted:
                with self._reading(key):
                    self._record(place)

    def _chunks(self, key: str) -> list[Any]:
        chunks = self.entries[key].chunks
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(self.shape(key)):
            raise DamagedCheckpointError(f"{self._problem(key)} (it has only some of the shards).")
        return chunks

    def _chunk(self, key: str, chunk: Any) -> Tensor:
        with self._reading(key):
            record = self._record(self._places[key, tuple(chunk.offsets)])
            values = unpickle(record, self.trusted, map_location="cpu")
            if values.shape != chunk.sizes:
                raise ValueError("its shape is not the one in the index")
            return values.detach()

    def _record(self, place: Any) -> IO[bytes]:
        if (name := place.relative_path) not in self._files:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.popitem()[1].close()
            self._files[name] = (self.directory / name).open("rb")
        self._files[name].seek(place.offset)
        record = io.BytesIO(self._files[name].read(place.length))
        if compression := getattr(place, "transform_descriptors", None):
            from torch.distributed.checkpoint import FileSystemReader

            transforms: Any = FileSystemReader(self.directory).transforms
            record = io.BytesIO(transforms.transform_load_stream(None, compression, record).read())
        check_checksums(record)
        record.seek(0)
        return record

    def _problem(self, part: str) -> str:
        return f"the checkpoint in {self.directory} is damaged: {part} cannot be read"

    def _reading(self, part: str) -> Any:
        return as_damage(self._problem(part))


def _here(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
