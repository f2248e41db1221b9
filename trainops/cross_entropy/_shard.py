"""How a rank's classes present themselves to torch.distributed.checkpoint."""

from typing import Any

import torch
from torch import Tensor


class Shard(Tensor):
    """This rank's rows of a tensor with one row for each class.

    A distributed checkpoint stores and loads it as part of that whole tensor. To everything else
    it is the plain tensor of the rows: operations and pickles give plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    class_start: int
    num_classes: int

    @staticmethod
    def of(rows: Tensor, classes: range, num_classes: int) -> Tensor:
        if len(classes) == num_classes:
            return rows
        shard = rows.detach().as_subclass(Shard)
        shard.class_start, shard.num_classes = classes.start, num_classes
        return shard

    def size(self, dim: int | None = None) -> Any:
        # The checkpoint loader compares size() with the size of the whole stored tensor.
        return torch.Size([self.num_classes, *self.shape[1:]]) if dim is None else self.shape[dim]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        offsets = torch.Size([self.class_start] + [0] * (self.dim() - 1))
        return [ChunkStorageMetadata(offsets, self.shape)] if len(self) else []

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self)
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        classes = range(self.class_start, self.class_start + len(self))
        return Shard.of(self.clone(), classes, self.num_classes)

    def __repr__(self, **_: Any) -> str:
        return f"{self.detach()} (from class {self.class_start} of {self.num_classes})"
