"""Notices a file of one rank's classes that the other ranks have no counterpart to.

Ranks may save their own rows in turn, so a save cannot know that the others never will. It
warns, and the next step, by which all ranks have passed that place, raises.
"""

import warnings

import torch
from torch.distributed import ProcessGroup

from ...runtime._callers import callers
from ...runtime._hosts import comes_true

FIX = (
    "Use trainops.save_checkpoint, save trainops.whole_state_dict(model), or train through "
    "trainops.trainers."
)
# These write on the first rank only.
_ONE_WRITER = ("lightning.", "lightning_fabric.", "accelerate.", "transformers.")
_PATIENCE_SECONDS = 5.0

_unanswered: dict[tuple[ProcessGroup, int], torch.device] = {}


def note_save(group: ProcessGroup, num_classes: int, device: torch.device) -> None:
    """Called when this rank's rows are pickled."""
    outside = (name for name, _ in callers() if not name.startswith(("trainops.", "torch.")))
    if (writer := next(outside, "")).startswith(_ONE_WRITER):
        raise RuntimeError(
            f"{writer.partition('.')[0]} writes on one rank, whose file would hold only a part "
            f"of the {num_classes} classes. {FIX}"
        )
    group.get_group_store().set(_key(num_classes, group.rank()), "")
    if group.rank() or (group, num_classes) in _unanswered:
        return
    if not comes_true(lambda: _all_saved(group, num_classes), _PATIENCE_SECONDS):
        _unanswered[group, num_classes] = device
        warnings.warn(_complaint(num_classes), stacklevel=2)


def refuse_unanswered_saves() -> None:
    """Called after an optimiser's step on a sharded parameter."""
    while _unanswered:
        (group, num_classes), device = _unanswered.popitem()
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # so the other ranks have reached this step
        if not _all_saved(group, num_classes):
            raise RuntimeError(_complaint(num_classes))


def _key(num_classes: int, rank: int) -> str:
    return f"trainops/saved/{num_classes}/{rank}"


def _all_saved(group: ProcessGroup, num_classes: int) -> bool:
    return group.get_group_store().check([_key(num_classes, r) for r in range(group.size())])


def _complaint(num_classes: int) -> str:
    return (
        f"rank 0 saved its part of {num_classes} classes, but not every rank has saved its own: "
        f"the others' classes are in no file. {FIX}"
    )
