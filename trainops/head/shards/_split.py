"""Which classes a rank's rows stand for, and the ways between those rows and the whole."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...loss._sharded import class_range
from ...runtime._groups import GroupHandle, position

MARK = "_trainops_mark"
SAVE_FIX = (
    "Use trainops.save_checkpoint, save trainops.whole_state_dict of the model and of the "
    "optimiser, or train through trainops.trainers. For a file on each rank, save "
    "trainops.local_state_dict."
)


@dataclass(frozen=True)
class Split:
    classes: range
    num_classes: int
    handle: GroupHandle

    @property
    def is_whole(self) -> bool:
        return len(self.classes) == self.num_classes

    def is_shared(self) -> bool:
        """Unlike `is_whole`, the same on all ranks even where there is a single class."""
        return self.ranks() > 1

    def ranks(self) -> int:
        return position(self.handle.resolve())[1]

    def extent(self) -> tuple[int, int, int]:
        """As files store it."""
        return self.classes.start, self.classes.stop, self.num_classes

    def require(self, saved: tuple[int, ...], what: str) -> None:
        if saved != self.extent():
            raise ValueError(
                f"{what} holds classes {range(*saved[:2])} of {saved[2]}, but this rank needs "
                f"{self.classes} of {self.num_classes}. A state dict has one rank's classes: "
                "use trainops.save_checkpoint and load_checkpoint to move between ranks."
            )

    def refuse_save(self) -> NoReturn:
        raise RuntimeError(
            f"this rank holds only classes {self.classes} of {self.num_classes}, and the others "
            f"would be in no file. {SAVE_FIX}"
        )

    def group(self) -> ProcessGroup | None:
        group = self.handle.resolve()
        rank, size = position(group)
        if self.classes != (expected := class_range(self.num_classes, rank, size)):
            raise RuntimeError(
                f"this head holds classes {self.classes}, but rank {rank} of {size} needs "
                f"{expected}. Create it after init_process_group, and use load_checkpoint to "
                "change the number of ranks."
            )
        return group

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole[self.classes.start : self.classes.stop]

    @torch.no_grad()
    def gather(self, own: Tensor, into: Tensor | None) -> None:
        """Writes all ranks' rows `into`, where given. The device holds one more shard at a time."""
        group = self.group()
        rank, size = position(group)
        for source in range(min(size, self.num_classes)):
            classes = class_range(self.num_classes, source, size)
            shape = (len(classes), *own.shape[1:])
            shard = own.detach().contiguous() if source == rank else own.new_empty(shape)
            if group is not None:
                dist.broadcast(shard, group=group, group_src=source)
            if into is not None:
                into[classes.start : classes.stop] = shard


class HoldsClasses:
    def _split(self) -> Split:
        raise NotImplementedError

    def _sharded_names(self) -> tuple[str, ...]:
        """The module's own tensors that have a row for each of this rank's classes."""
        raise NotImplementedError


def holder_of(module: nn.Module) -> HoldsClasses | None:
    return module if isinstance(module, HoldsClasses) else vars(module).get(MARK)


class Unpicklable:
    """Whatever has this among its attributes can be copied, but not saved."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def __deepcopy__(self, _: Any) -> "Unpicklable":
        return self

    def __reduce_ex__(self, _: Any) -> NoReturn:
        self.split.refuse_save()


def keep_from_pickles(rows: Tensor, split: Split) -> Tensor:
    if not split.is_whole:
        vars(rows)["_trainops_rows"] = Unpicklable(split)
    return rows
