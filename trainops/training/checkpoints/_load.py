"""Loading on any number of ranks. Nothing changes until every rank has read all that it needs."""

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ...runtime import _groups
from ...storage._checkpoint import Checkpoint
from ...storage._files import DamagedCheckpointError
from ...storage._pickles import UntrustedError
from . import _folder
from ._agreement import gather, on_all_ranks
from ._class_maps import ClassMap
from ._model import ModelState
from ._states import States

_ATTEMPTS = 50  # beside a writer who keeps replacing the checkpoint


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    part: str | None = None,
    class_map: ClassMap | Mapping[str, ClassMap] | None = None,
    weights_only: bool = True,
    process_group: ProcessGroup | None = None,
) -> Any:
    """Loads what `save_checkpoint` wrote on any number of ranks, and returns its `extra`.

    Args:
        part: the name of a saved submodule, such as "backbone", of which `model` is a copy.
        class_map: for each class of the head, its id in the checkpoint, or -1 if it is new; or
            {new id: old id}. New classes keep their weights, and their optimiser state is zero.
            With several heads, a dict of such maps by the head's name.
        weights_only: False unpickles objects of any class, which can run code from the files.

    Raises:
        FileNotFoundError: Only if no save has completed.
        DamagedCheckpointError: If a part of the checkpoint is missing or has changed.
    """
    group = _groups.resolve(process_group)
    folder = on_all_ranks(lambda: _folder.as_folder(directory), group)
    weights = on_all_ranks(lambda: ModelState(model), group)

    def read(checkpoint: Checkpoint) -> tuple[States, Any]:
        checkpoint.version()
        if not group or group.rank() == 0:
            checkpoint.check_layout()
        states = States(checkpoint, weights, weights.optimizers(optimizer), part, class_map)
        return states, checkpoint.extra(*_groups.position(group))

    states, extra = _read_one_save(folder, not weights_only, read, group)
    on_all_ranks(states.apply, group)
    return extra


def _read_one_save(
    folder: Path, trusted: bool, read: Callable[[Checkpoint], Any], group: ProcessGroup | None
) -> Any:
    """The same one on all ranks."""

    def open_it() -> Checkpoint | None:
        with _naming_the_way_to_trust(folder):
            return Checkpoint(folder, trusted) if _folder.has_checkpoint(folder) else None

    def read_unless_replaced(checkpoint: Checkpoint) -> Any:
        try:
            with checkpoint, _naming_the_way_to_trust(folder):
                return read(checkpoint)
        except DamagedCheckpointError:
            if not checkpoint.is_replaced():
                raise

    for _ in range(_ATTEMPTS):
        found = on_all_ranks(open_it, group)
        if len(set(gather(found and hashlib.sha256(found.index_bytes).digest(), group))) > 1:
            continue
        if found is None:
            raise FileNotFoundError(f"{folder} holds no complete checkpoint.")
        result = on_all_ranks(lambda found=found: read_unless_replaced(found), group)  # type: ignore[misc]
        if all(gather(result is not None, group)):
            return result
    raise RuntimeError(
        f"the ranks find different checkpoints in {folder}, or saves keep replacing it. Give all "
        "ranks one path, on a file system that they share."
    )


@contextlib.contextmanager
def _naming_the_way_to_trust(folder: Path) -> Iterator[None]:
    try:
        yield
    except UntrustedError as error:
        raise pickle.UnpicklingError(
            f"the checkpoint in {folder} needs to unpickle {error.name}, which can run code. Allow "
            "it with torch.serialization.safe_globals, or if you trust the checkpoint, load it "
            "with weights_only=False."
        ) from None
