"""Which classes a rank's rows stand for, and the ways between those rows and the whole."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...loss._sharded import class_range
from ...runtime._groups import GroupHandle, position
from ._lone_saves import note_save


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
        return position(self.handle.resolve())[1] > 1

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

    def note_save(self, device: torch.device) -> None:
        if not self.is_whole and dist.is_initialized() and (group := self.handle.resolve()):
            note_save(group, self.num_classes, device)
