"""How a rank's classes present themselves to torch.distributed.checkpoint."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import _torch_private as private
from ..runtime._torch_private import pytree

_aten = torch.ops.aten
_COPIES = (_aten.detach.default, _aten.clone.default, private.to_copy_op())


class Shard(Tensor):
    """A tensor with a row for each class, of which this rank holds only `rows`.

    Like a DTensor, which cannot express `class_range`'s split, it has the whole tensor's shape,
    and so do its copies. Every other operation, and pickling, sees the plain rows.
    """

    __torch_function__ = private.no_torch_function()

    rows: Tensor
    class_start: int

    @staticmethod
    def of(rows: Tensor, class_start: int, num_classes: int) -> Tensor:
        if len(rows) == num_classes:
            return rows
        shape = (num_classes, *rows.shape[1:])
        shard = private.wrapper_tensor(Shard, shape, dtype=rows.dtype, device=rows.device)
        shard.rows, shard.class_start = rows.detach(), class_start
        return shard

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], pytree.tree_map(unwrap, kwargs or {})
        # An asynchronous save makes room for its copy in this way.
        if op is _aten.new_empty.default and tuple(args[1]) == first.shape:
            return first._like(op(first.rows, first.rows.shape, **kwargs))
        result = op(*pytree.tree_map(unwrap, args), **kwargs)
        return first._like(result) if op in _COPIES else result

    def _like(self, rows: Tensor) -> Tensor:
        return Shard.of(rows, self.class_start, len(self))

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        offsets = torch.Size([self.class_start] + [0] * (self.dim() - 1))
        return [ChunkStorageMetadata(offsets, self.rows.shape)] if len(self.rows) else []

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.rows)
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        return self.rows

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.rows.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Shard({self.rows}, from class {self.class_start} of {len(self)})"


def unwrap(value: Any) -> Any:
    return value.rows if isinstance(value, Shard) else value
