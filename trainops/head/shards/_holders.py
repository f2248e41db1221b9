"""The modules that hold a rank's classes, heads and the user's own, and their state dicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...loss._sharded import class_range
from ...runtime._groups import GroupHandle, position
from ._shard import Shard, unwrap
from ._split import Split
from ._watch import watch

_Module = TypeVar("_Module", bound=nn.Module)
_MARK = "_trainops_mark"


class HoldsClasses:
    def _split(self) -> Split:
        raise NotImplementedError

    def _sharded_names(self) -> tuple[str, ...]:
        """The module's own tensors that have a row for each of this rank's classes."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Mark(HoldsClasses):
    split: Split
    names: tuple[str, ...]

    def _split(self) -> Split:
        return self.split

    def _sharded_names(self) -> tuple[str, ...]:
        return self.names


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
    if _holder(module) is not None:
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
    setattr(module, _MARK, _Mark(split, names))
    module.register_state_dict_post_hook(show_shards)
    module.register_load_state_dict_pre_hook(take_own_rows)
    watch(module, split, names)


def mark_tied_modules(model: nn.Module) -> None:
    """Marks the modules that share a sharded parameter, so that their state dicts show it too."""
    splits = splits_of(model)
    for module in model.modules():
        tied = {n: splits[p] for n, p in module.named_parameters(recurse=False) if p in splits}
        if tied and _holder(module) is None:
            add_mark(module, next(iter(tied.values())), tuple(tied))


def _holder(module: nn.Module) -> HoldsClasses | None:
    return module if isinstance(module, HoldsClasses) else vars(module).get(_MARK)


def splits_of(model: nn.Module) -> dict[Tensor, Split]:
    """Every sharded parameter and buffer, in the same order on all ranks."""
    return {
        getattr(module, name): split
        for module in model.modules()
        if (holder := _holder(module)) is not None
        for split in [holder._split()]
        for name in holder._sharded_names()
    }


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _entries(module: nn.Module, state: dict[str, Any], prefix: str) -> tuple[Split, list[str]]:
    holder = _holder(module)
    assert holder is not None
    return holder._split(), [prefix + n for n in holder._sharded_names() if prefix + n in state]


def _extent(split: Split) -> tuple[int, int, int]:
    return split.classes.start, split.classes.stop, split.num_classes


def show_shards(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    split, keys = _entries(module, state, prefix)
    metadata["classes"] = _extent(split)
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
            saved = _extent(value.place)
        else:
            saved = tuple(metadata.get("classes", _extent(split)))
        if saved[2] == split.num_classes == len(rows):
            state[key] = split.own_rows(rows)
        elif saved != _extent(split):
            raise ValueError(
                f"{key} holds classes {range(*saved[:2])} of {saved[2]}, but this rank needs "
                f"{split.classes} of {split.num_classes}. A state dict has one rank's classes: "
                "use trainops.save_checkpoint and load_checkpoint to move between ranks."
            )
