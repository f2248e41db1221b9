"""Which saved class each of a head's classes takes its row from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...head.shards._holders import splits_of
from ...head.shards._split import Split

ClassMap = Mapping[int, int] | Sequence[int] | Tensor


def as_old_ids(class_map: Any, num_classes: int) -> Tensor:
    """For each class its old id, or -1."""
    is_mapping = isinstance(class_map, Mapping)
    given = _integers(list(class_map.values()) if is_mapping else class_map)
    if len(given) and given.min() < -1:
        raise ValueError(f"class_map marks a new class with -1, not {int(given.min())}.")
    if not is_mapping:
        if given.shape != (num_classes,):
            raise ValueError(
                f"class_map must give the old id of each of the {num_classes} classes, or -1, "
                f"but has shape {tuple(given.shape)}."
            )
        return given
    new = _integers(list(class_map))
    if len(outside := new[(new < 0) | (new >= num_classes)]):
        raise ValueError(
            f"class_map is {{new id: old id}}, and {int(outside[0])} is not one of the head's "
            f"{num_classes} classes."
        )
    return torch.full((num_classes,), -1, device="cpu").index_copy_(0, new, given)


def _integers(values: Any) -> Tensor:
    ids = torch.as_tensor(values, device="cpu")
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"class_map must hold integer class ids, not {ids.dtype}.")
    return ids.long()


def old_ids_of(
    class_map: Any, model: nn.Module, splits: dict[Tensor, Split]
) -> dict[Tensor, Tensor]:
    """The old ids of all classes, for each sharded tensor that `class_map` covers."""
    if class_map is None:
        return {}
    if isinstance(class_map, Mapping) and any(isinstance(name, str) for name in class_map):
        modules = dict(model.named_modules())
        modules |= {name.removeprefix("module."): module for name, module in modules.items()}
        if unknown := class_map.keys() - modules.keys():
            raise ValueError(
                f"class_map names {sorted(map(str, unknown))[:3]}, which are not modules of the "
                "model. Its keys are integer class ids, or the names of heads."
            )
        named = [(modules[name], each) for name, each in class_map.items()]
        maps = [old_ids_of(each, module, splits_of(module)) for module, each in named]
        return {tensor: ids for each in maps for tensor, ids in each.items()}
    counts = {split.num_classes for split in splits.values()}
    if len(counts) != 1:
        raise ValueError(
            f"class_map needs one set of classes, but the model has {len(counts)}. With several "
            "heads, pass {name of the head: its map}."
        )
    return dict.fromkeys(splits, as_old_ids(class_map, counts.pop()))


@torch.no_grad()
def copy_rows(
    own: Tensor, old_ids: Tensor, shards: Iterable[tuple[range, Callable[[], Tensor]]]
) -> None:
    """Gives row i of `own` that of class `old_ids[i]`. Reads only the shards that it needs."""
    for classes, read in shards:
        (rows,) = ((old_ids >= classes.start) & (old_ids < classes.stop)).nonzero(as_tuple=True)
        if len(rows):
            values = read()
            own[rows] = values[(old_ids[rows] - classes.start).to(values.device)].to(own)
