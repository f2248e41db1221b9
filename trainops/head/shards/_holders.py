"""The modules that hold a rank's classes, heads and the user's own, and their state dicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...loss._sharded import class_range
from ...runtime._groups import GroupHandle, position
from ._shard import Shard, unwrap
from ._split import MARK, HoldsClasses, Split, holder_of
from ._watch import watch, watch_copy

_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True)
class _Mark(HoldsClasses):
    split: Split
    names: tuple[str, ...]

    def _split(self) -> Split:
        return self.split

    def _sharded_names(self) -> tuple[str, ...]:
        return self.names

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Mark":
        watch_copy(self, memo)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.split.is_whole else self.split.refuse_save()


def mark_sharded(
    module: _Module,
    num_classes: int,
    names: Sequence[str] | None = None,
    *,
    process_group: ProcessGroup | None = None,
) -> _Module:
    """Declares that tensors of `module` have a row for each class in this rank's `class_range`.

    Clipping, `exclude_from_ddp`, checkpoints and the trainers then treat them as a head's.

    Args:
        names: of the module's own parameters or buffers. By default, all its own parameters.
    """
    if holder_of(module) is not None:
        raise ValueError(f"this {type(module).__name__} is already known to be sharded.")
    if names is None:
        names = [name for name, _ in module.named_parameters(recurse=False)]
    names = (names,) if isinstance(names, str) else tuple(names)
    if not names:
        raise ValueError(f"{type(module).__name__} has no parameters of its own to mark.")
    handle = GroupHandle(process_group)
    split = Split(class_range(num_classes, *position(handle.resolve())), num_classes, handle)
    for name in names:
        if (shape := tuple(getattr(module, name).shape))[:1] != (len(split.classes),):
            raise ValueError(
                f"{name} must have a row for each of this rank's classes, {split.classes}, but "
                f"has shape {shape}."
            )
    add_mark(module, split, names)
    return module


def add_mark(module: nn.Module, split: Split, names: tuple[str, ...]) -> None:
    setattr(module, MARK, _Mark(split, names))
    module.register_state_dict_post_hook(show_shards)
    module.register_load_state_dict_pre_hook(take_own_rows)
    watch(module)


def mark_tied_modules(model: nn.Module) -> None:
    """Marks the modules that share a sharded parameter, so that their state dicts show it too."""
    splits = splits_of(model)
    for module in model.modules():
        tied = {n: splits[p] for n, p in module.named_parameters(recurse=False) if p in splits}
        if tied and holder_of(module) is None:
            add_mark(module, next(iter(tied.values())), tuple(tied))


def splits_of(model: nn.Module) -> dict[Tensor, Split]:
    """Every sharded parameter and buffer, in the same order on all ranks."""
    return {
        getattr(module, name): split
        for module in model.modules()
        if (holder := holder_of(module)) is not None
        for split in [holder._split()]
        for name in holder._sharded_names()
    }


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _entries(module: nn.Module, state: dict[str, Any], prefix: str) -> tuple[Split, list[str]]:
    holder = holder_of(module)
    assert holder is not None
    return holder._split(), [prefix + n for n in holder._sharded_names() if prefix + n in state]


def show_shards(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    split, keys = _entries(module, state, prefix)
    metadata["classes"] = split.extent()
    for key in keys:
        if not isinstance(state[key], nn.Parameter):  # as under keep_vars
            state[key] = Shard.of(state[key], split)


def take_own_rows(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Accepts this rank's own shard, or the whole."""
    split, keys = _entries(module, state, prefix)
    for key in keys:
        value = state[key]
        state[key] = rows = unwrap(value)
        if isinstance(value, Shard):
            saved = value.place.extent()
        else:
            saved = tuple(metadata.get("classes", split.extent()))
        if saved[2] == split.num_classes == len(rows):
            state[key] = split.own_rows(rows)
        else:
            split.require(saved, key)
