"""How a rank's classes present themselves to torch.distributed.checkpoint."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._callers import callers
from ...runtime._torch_private import pytree
from ._lone_saves import FIX
from ._split import Split

_aten = torch.ops.aten
_COPIES = ("aten::detach", "aten::clone", "aten::_to_copy")
# Ops that pick by position along their `dim`, which is 0 where they have none.
_PICKS = {
    getattr(_aten, name)
    for names in (
        "slice select narrow split split_with_sizes unbind gather take embedding index_select",
        "index_fill index_fill_ index_copy index_copy_ index_add index_add_",
        "scatter scatter_ scatter_add scatter_add_",
    )
    for name in names.split()
}
_INDEXES = {_aten.index, _aten.index_put, _aten.index_put_}


class Shard(Tensor):
    """A tensor with a row for each class, of which this rank holds only `rows`.

    Like a DTensor, which cannot express `class_range`'s split, it has the whole tensor's shape,
    and so do its copies. Picking rows by number is refused, since it would mean other classes on
    each rank. Every other operation, and pickling, sees the plain rows.
    """

    rows: Tensor
    place: Split

    @staticmethod
    def of(rows: Tensor, split: Split) -> Tensor:
        if split.is_whole:
            return rows
        shape = (split.num_classes, *rows.shape[1:])
        shard = private.wrapper_tensor(Shard, shape, rows.dtype, rows.device)
        shard.rows, shard.place = rows.detach(), split
        return shard

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], pytree.tree_map(unwrap, kwargs or {})
        # An asynchronous save makes room for its copy in this way.
        if op is _aten.new_empty.default and tuple(args[1]) == first.shape:
            return first._like(op(first.rows, first.rows.shape, **kwargs))
        if isinstance(first, Shard):
            if _picks_rows(op, private.named_arguments(op, args) | kwargs):
                raise IndexError(
                    f"this tensor of a state dict holds only classes {first.place.classes} of "
                    f"{len(first)}, so its rows cannot be picked by number. Use "
                    "trainops.whole_state_dict, trainops.load_classes, or the head's own weight."
                )
            if op is _aten.copy_.default and unwrap(args[1]).shape == first.shape:
                args = (first, first.place.own_rows(args[1]), *args[2:])
        result = op(*pytree.tree_map(unwrap, args), **kwargs)
        return first._like(result) if op.name() in _COPIES else result

    def _like(self, rows: Tensor) -> Tensor:
        return Shard.of(rows, self.place)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        offsets = torch.Size([self.place.classes.start] + [0] * (self.dim() - 1))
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

    def __deepcopy__(self, _: Any) -> Tensor:
        return self._like(self.rows.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.place.note_save(self.device)
        return self.rows.__reduce_ex__(protocol)

    # safetensors asks these. It takes a tensor without storage for one that shares none.
    def untyped_storage(self) -> NoReturn:
        raise NotImplementedError("a rank's classes have no storage of the whole tensor's size.")

    storage = untyped_storage

    def data_ptr(self) -> int:
        if any(name.startswith("safetensors") for name, _ in callers()):
            raise RuntimeError(
                f"this rank holds only classes {self.place.classes} of {len(self)}. {FIX}"
            )
        return 0  # by which torch knows a tensor without memory of its own

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Shard({self.rows}, from class {self.place.classes.start} of {len(self)})"


def _picks_rows(op: Any, arguments: dict[str, Any]) -> bool:
    if op.overloadpacket in _INDEXES:
        return arguments["indices"][0] is not None
    shard = next(iter(arguments.values()))
    if op.overloadpacket not in _PICKS or arguments.get("dim", 0) % shard.dim():
        return False
    if op.overloadpacket is _aten.slice:
        picked = slice(*(arguments.get(name) for name in ("start", "end", "step")))
        return len(range(len(shard))[picked]) != len(shard)
    return True


def unwrap(value: Any) -> Any:
    return value.rows if isinstance(value, Shard) else value
