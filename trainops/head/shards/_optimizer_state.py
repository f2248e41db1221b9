"""An optimiser's state dict, and which of it has a row for each class."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...runtime._trees import KeyPath, map_leaves
from ._shard import Shard
from ._split import Split

# In a parameter group of `local_state_dict`, since torch keeps a group's keys when it loads one.
PLACES = "trainops_classes"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_by_id(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, Tensor]:
    ids = [j for group in saved["param_groups"] for j in group["params"]]
    return dict(zip(ids, parameters_of(optimizer), strict=False))


def own_rows(value: Tensor, split: Split) -> Tensor | None:
    """Of this rank's rows or those of all classes. None if it is neither."""
    if isinstance(value, Shard):
        split.require(value.place.extent(), "the optimiser's state")
        return value.rows
    if value.dim() and len(value) == len(split.classes):
        return value
    is_whole = value.dim() and len(value) == split.num_classes
    return split.own_rows(value.to_dense()).clone() if is_whole else None


def with_rows(
    optimizer: Optimizer,
    saved: dict[str, Any],
    splits: dict[Tensor, Split],
    convert: Callable[[Tensor, Split], Tensor],
    other: Callable[[Tensor, Split], Tensor] | None = None,
) -> dict[str, Any]:
    """A copy of the state dict `saved`, with `convert` applied to this rank's rows in it.

    `other` takes a sharded parameter's state that has no row for each class, which is else refused.
    """
    parameters = parameters_by_id(optimizer, saved)

    def visit(path: KeyPath, value: Any) -> Any:
        split = splits.get(parameters.get(path[0]))  # type: ignore[arg-type]
        if split is None or not isinstance(value, Tensor):
            return value
        if value.dim() == 0 or (value.numel() == 1 and len(split.classes) != 1):
            return value  # such as the number of steps
        if (rows := own_rows(value, split)) is not None:
            return convert(rows.to_dense(), split)
        if other is None:
            raise ValueError(
                f"{type(optimizer).__name__}'s {path[-1]} does not have a row for each class, so "
                "it cannot follow the classes. Give the head an optimiser with elementwise state, "
                "such as SGD or Adam."
            )
        return other(value, split)

    return saved | {"state": map_leaves(visit, saved["state"])}


def note_places(optimizer: Optimizer, saved: dict[str, Any], splits: dict[Tensor, Split]) -> None:
    for group, copy in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if places := _places(group, splits):
            copy[PLACES] = [split.extent() for split in places]


def check_places(group: dict[str, Any], saved: dict[str, Any], splits: dict[Tensor, Split]) -> None:
    """Refuses a saved group of another rank."""
    for split, extent in zip(_places(group, splits), saved.get(PLACES, ()), strict=False):
        split.require(tuple(extent), "the optimiser's state")
    saved.pop(PLACES, None)


def _places(group: dict[str, Any], splits: dict[Tensor, Split]) -> list[Split]:
    return [splits[parameter] for parameter in group["params"] if parameter in splits]


def as_own(optimizer: Optimizer, saved: dict[str, Any], splits: dict[Tensor, Split]) -> Any:
    """What this rank loads of a state dict that is whole, or its own."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group, copy in zip(optimizer.param_groups, groups, strict=False):
        check_places(group, copy, splits)
    return with_rows(optimizer, saved | {"param_groups": groups}, splits, _as_is, _as_is)


def _as_is(value: Tensor, _: Split) -> Tensor:
    return value
