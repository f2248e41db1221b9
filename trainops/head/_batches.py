"""Joins the ranks' batches, which may differ in size, and hands gradients back to their owners."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ..runtime import _groups, _hosts
from ..runtime._exchanges import exchange

# torch 2.11 has only the older name, and later releases warn about it.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or getattr(
    dist, "reduce_scatter_tensor", None
)


@dataclass(frozen=True)
class Batches:
    """The joined batch has `slots` rows for each rank. This rank fills `rows` of its own."""

    group: ProcessGroup | None
    rows: int
    slots: int

    @classmethod
    def agree(cls, own: Tensor, group: ProcessGroup | None, limit: int | None) -> "Batches":
        """Makes room for the largest batch, or for `limit` rows without asking the other ranks."""
        rows = own.shape[0]
        if limit is not None and rows > limit:
            raise ValueError(f"a batch of {rows} exceeds max_batch_size={limit}.")
        if group is None:
            return cls(None, rows, rows)
        if limit is not None:
            return cls(group, rows, limit)
        if own.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would freeze the other ranks' batch sizes. Give the "
                "ShardedClassifier a max_batch_size."
            )
        return cls(group, rows, _hosts.largest(rows, group, own.device))

    def join(self, own: Tensor, padding: int = 0) -> Tensor:
        if self.group is None:
            return own.contiguous()
        return _groups.all_gather(self._padded(own, padding), self.group).flatten(0, 1)

    def join_with(self, own: Tensor, padding: int, rider: Tensor) -> tuple[Tensor, Tensor]:
        """`join`, and from the same exchange a row of `rider` for each rank."""
        sent = torch.cat([rider, self._padded(own, padding).flatten()])
        riders, rows = _groups.stack_ranks(sent, self.group).tensor_split([len(rider)], 1)
        return rows.contiguous().view(self.ranks * self.slots, *own.shape[1:]), riders

    def _padded(self, own: Tensor, padding: int) -> Tensor:
        if self.rows == self.slots:
            return own
        return F.pad(own, (0, 0) * (own.dim() - 1) + (0, self.slots - self.rows), value=padding)

    def own_rows(self) -> slice:
        first = 0 if self.group is None else self.group.rank() * self.slots
        return slice(first, first + self.rows)

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    def own_sums(self, joined: Tensor) -> Tensor:
        """This rank's rows of the sum over ranks."""
        if self.group is None:
            return joined
        assert _reduce_scatter is not None
        own = joined.new_empty((self.slots, joined.shape[1]))
        exchange(_reduce_scatter, self.group, own, joined)
        return own[: self.rows]

    def return_gradient(self, joined: Tensor) -> Tensor:
        """The same, times the world size that DDP divides by."""
        return joined if self.group is None else self.own_sums(joined).mul_(self.ranks)
