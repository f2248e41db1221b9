"""The layout of `save_checkpoint`'s folder: tensors under keys, and the structures that hold them.

model.NAME, optimizers.I.state.J.NAME   a tensor; a nested one has its whole path as the key
structure.model, structure.optimizers.I all else, with None for each tensor, and their keys
optimizers.I.param_groups, extra        each in a tuple of one
extra_of_rank.R.of.N                    the same, where a rank's differs from the first's
trainops_checkpoint_version
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime._trees import KeyPath, dotted, map_leaves
from ._distributed import DistributedFolder
from ._files import DamagedCheckpointError

VERSION = 2
VERSION_KEY = "trainops_checkpoint_version"


@dataclass(frozen=True)
class Stored:
    """Stands for a tensor that has not been read."""

    key: str
    was_on_gpu: bool = False


class Layout:
    """Collects the flat dict for torch to write, and each key's place in its nested view."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.paths: dict[str, KeyPath] = {}
        self.add((VERSION_KEY,), torch.tensor(VERSION, device="cpu"))

    def add(self, path: KeyPath, value: Any) -> str:
        path = tuple(map(str, path))
        while dotted(path) in self.values:  # as from the keys 0 and "0"
            path = (*path[:-1], f"{path[-1]}'")
        self.values[dotted(path)], self.paths[dotted(path)] = value, path
        return dotted(path)

    def add_tree(self, path: KeyPath, tree: Any, about: Any, is_separate: Any) -> None:
        """The leaves that are `is_separate` get keys. `about` comes back beside the tree."""
        keys, numbers = {}, itertools.count()

        def take(inner: KeyPath, leaf: Any) -> Any:
            number = next(numbers)
            if not is_separate(leaf):
                return leaf
            keys[number] = self.add((*path, *inner), leaf), leaf.is_cuda
            return None

        self.add(("structure", *path), (map_leaves(take, tree), keys, about))


class Checkpoint(DistributedFolder):
    def version(self) -> int:
        if VERSION_KEY not in self.entries:
            raise ValueError(f"{self.directory} was not written by trainops.save_checkpoint.")
        if (version := int(self.tensor(VERSION_KEY))) > VERSION:
            raise ValueError(f"{self.directory} was saved by a newer trainops. Upgrade to load it.")
        if version > 1 and not self.is_sealed:
            raise DamagedCheckpointError(f"{self._problem('its index')} (its end is missing).")
        return version

    def tree(self, name: str) -> tuple[Any, Any]:
        """The state dict of "model" or "optimizers.I", with `Stored` tensors, and its `about`."""
        if self.version() == 1:
            from ._version_1 import tree_of

            return tree_of(self, name, Stored), None
        (skeleton, keys, about), numbers = self.value(f"structure.{name}"), itertools.count()

        def put(_: KeyPath, leaf: Any) -> Any:
            return Stored(*keys[number]) if (number := next(numbers)) in keys else leaf

        return map_leaves(put, skeleton), about

    def read(self, stored: Stored) -> Tensor:
        tensor = self.tensor(stored.key)
        return tensor.cuda() if stored.was_on_gpu and torch.cuda.is_available() else tensor

    def filled(self, tree: Any) -> Any:
        return map_leaves(lambda _, x: self.read(x) if isinstance(x, Stored) else x, tree)

    def extra(self, rank: int, ranks: int) -> Any:
        own = f"extra_of_rank.{rank}.of.{ranks}"
        return self.value(own if own in self.entries else "extra")[0]
