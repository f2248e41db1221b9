"""Which process group an op exchanges over, and the collectives it uses there."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ._exchanges import exchange
from ._subgroups import GroupSize, check_size, default_group, own_subgroup
from ._torch_private import group_by_name, is_alive


def resolve(group: ProcessGroup | None) -> ProcessGroup | None:
    """The group to exchange over, or None. An explicit group is used even at size one."""
    if group is not None:
        if isinstance(group, int):  # what new_group returns to the ranks it leaves out
            raise ValueError(
                "this rank is not a member of the given process_group. "
                "Give each rank the subgroup that contains it."
            )
        return group
    world = default_group()
    return world if world is not None and world.size() > 1 else None


def has_ranks() -> bool:
    return resolve(None) is not None


def all_gather(row: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """Every rank's `row`, stacked in rank order. Not differentiable."""
    rows = row.new_empty((group.size(), *row.shape))
    # torch 2.14 renamed it.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    exchange(gather, group, rows.view(-1), row.contiguous().view(-1))
    return rows


def stack_ranks(tensor: torch.Tensor, group: ProcessGroup | None) -> torch.Tensor:
    """Every rank's `tensor`, along a new first dimension."""
    return tensor[None] if group is None else all_gather(tensor, group)


def position(group: ProcessGroup | None) -> tuple[int, int]:
    """(rank, world size) in a resolved group."""
    return (0, 1) if group is None else (group.rank(), group.size())


class GroupHandle:
    """Holds a module's `process_group`, which itself can be neither copied nor pickled.

    Copies share the group. A pickle keeps its name and ranks, and finds it again where a group
    with both exists. Otherwise using it is an error: a lost subgroup never becomes the world.
    Given a `size`, a pickle keeps that, and stands for the subgroup of whichever rank loads it.
    """

    _FORMAT = 2
    _size: GroupSize | None = None

    def __init__(self, group: ProcessGroup | None, size: GroupSize | None = None) -> None:
        self._group = None if group is None else resolve(group)
        self._lost: tuple[str, list[int]] | None = None
        self._ranks = None if group is None else dist.get_process_group_ranks(group)
        self._is_world = group is not None and group is dist.group.WORLD
        if size is not None:
            if group is not None:
                raise ValueError("pass a process_group or a group_size, not both.")
            check_size(size)
            self._size = size
            own_subgroup(size)

    def get(self) -> ProcessGroup | None:
        """The group as the user gave it; None stands for the default."""
        if self._lost is not None:
            self._group = _find(*self._lost)
            self._lost = None
        return self._group if self._size is None else own_subgroup(self._size)

    def resolve(self) -> ProcessGroup | None:
        if self._size is not None:
            return own_subgroup(self._size)
        return resolve(self.get()) if self._group is None else self._group

    def is_destroyed(self) -> bool:
        return self._group is not None and not is_alive(self._group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupHandle":
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._size is not None:
            return {"format": 2, "subgroup": None, "size": self._size}
        subgroup = self._lost
        if self._group is not None and self._ranks is not None and not self._is_world:
            subgroup = (str(self._group.group_name), self._ranks)
        return {"format": 1, "subgroup": subgroup}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > self._FORMAT:
            raise ValueError("this module was saved by a newer trainops. Upgrade to load it.")
        self._group, self._is_world, self._size = None, False, state.get("size")
        self._lost = state["subgroup"]
        self._ranks = self._lost and self._lost[1]


class HasGroup:
    """Gives a module a `process_group` that survives copying and pickling."""

    @property
    def process_group(self) -> ProcessGroup | None:
        return self._group.get()

    @process_group.setter
    def process_group(self, group: ProcessGroup | None) -> None:
        self._group = GroupHandle(group)


def _find(name: str, ranks: list[int]) -> ProcessGroup:
    try:
        group = group_by_name(name)
        if dist.get_process_group_ranks(group) == ranks:
            return group
    except (RuntimeError, ValueError, KeyError):
        pass
    raise RuntimeError(
        f"this module was saved with a process group of ranks {ranks}, which does not exist "
        "here. Set its process_group to the group to use, or to None for the default group."
    )
