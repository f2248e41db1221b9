"""Resumes a run of insightface's arcface_torch, which writes one whole checkpoint on each rank."""

import os
import pickle
from collections.abc import Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...head._classifier import ShardedClassifier
from ...head.shards._optimizer_state import PLACES, parameters_by_id
from ...runtime._groups import position
from ...storage._files import DamagedCheckpointError, as_damage, check_checksums, read_file
from ...storage._pickles import UntrustedError
from .._optimizers import check_kind
from ._agreement import on_all_ranks
from ._class_maps import copy_rows
from ._foreign import rank_files
from ._model import ModelState

_BACKBONE, _HEAD = "state_dict_backbone", "state_dict_softmax_fc"
_OPTIMIZER, _SCHEDULER = "state_optimizer", "state_lr_scheduler"
_STATES = _BACKBONE, _HEAD, _OPTIMIZER, _SCHEDULER


def load_insightface_checkpoint(
    directory: str | os.PathLike[str],
    backbone: nn.Module,
    head: ShardedClassifier,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
) -> dict[str, Any]:
    """Resumes from the `checkpoint_gpu_N.pt` files of insightface's `train_v2.py`.

    Call it on every rank. Any number of ranks can load the files: weights and optimiser state
    follow the class. Each file has its own running statistics. On the same number of ranks each
    rank gets its own back, and otherwise all get rank 0's. It runs no code from the files, and
    changes nothing unless they fit on every rank.

    Args:
        directory: the run's output folder, with the files of all its ranks.
        backbone: the network, which may be converted, compiled or wrapped in DDP.
        head: takes the place of `PartialFC_V2`.
        optimizer: of the saved kind and with the saved groups: the backbone's, then the head's.
        scheduler: of the saved kind.

    Returns:
        The file's other entries: `epoch` and `global_step`.

    Raises:
        FileNotFoundError: If the folder has no such file.
        DamagedCheckpointError: If a file is damaged, or the files are of different steps.
        ValueError: If a rank's file is missing, or the files are of another model or optimiser.
    """
    group = head._split().group()

    def read() -> tuple[dict[str, Any], Mapping[str, Any]]:
        files = _Files(Path(directory).expanduser(), head)
        states: dict[str, Any] = {_BACKBONE: _backbone_state(files.own[_BACKBONE], backbone)}
        states[_HEAD] = files.own_rows([each[_HEAD]["weight"] for each in files.contents])
        if optimizer is not None:
            states[_OPTIMIZER] = _optimizer_state(files, optimizer, head)
        return states, files.own

    states, own = on_all_ranks(read, group)
    backbone.load_state_dict(states[_BACKBONE])
    with torch.no_grad():
        head.weight.copy_(states[_HEAD])
    if optimizer is not None:
        optimizer.load_state_dict(states[_OPTIMIZER])
    if scheduler is not None:
        scheduler.load_state_dict(own[_SCHEDULER])
    return {key: value for key, value in own.items() if key not in _STATES}


class _Files:
    """They are mapped, so a rank reads only those that it takes something from."""

    def __init__(self, folder: Path, head: ShardedClassifier) -> None:
        if not (found := list(folder.glob("checkpoint_gpu_*.pt"))):
            raise FileNotFoundError(
                f"{folder} holds no checkpoint_gpu_N.pt, which insightface writes under "
                "save_all_states. For class weights alone, use load_classes."
            )
        paths, self.classes = rank_files(found), head.classes
        self.contents = [_read(path) for path in paths]
        if len(set(steps := [each["global_step"] for each in self.contents])) > 1:
            raise DamagedCheckpointError(
                f"the files in {folder} are of different steps, {steps}: a save was interrupted, "
                "or a run on more ranks left files there. Keep only the files of one save."
            )
        weights = [each[_HEAD]["weight"] for each in self.contents]
        self.bounds = [range(*pair) for pair in pairwise([0, *accumulate(map(len, weights))])]
        saved = self.bounds[-1].stop, weights[0].shape[1]
        if saved != (wanted := (head.num_classes, head.weight.shape[1])):
            raise ValueError(
                f"the files in {folder} hold (classes, features) of {saved}, but the head has "
                f"{wanted}. Check that no rank's file is missing. To change the classes, use "
                "load_classes."
            )
        if head.bias is not None:
            raise ValueError("insightface's head has no bias. Build the head without one.")
        rank, ranks = position(head._split().group())
        self.own = self.contents[own := rank if ranks == len(paths) else 0]
        for index, (path, rows) in enumerate(zip(paths, self.bounds, strict=True)):
            if index == own or (rows.start < self.classes.stop and self.classes.start < rows.stop):
                with as_damage(f"{path} is damaged"):
                    check_checksums(path)

    def own_rows(self, parts: list[Tensor]) -> Tensor:
        """This rank's classes of a tensor of which each file has a part."""
        rows = parts[0].new_empty((len(self.classes), *parts[0].shape[1:]))
        ids = torch.arange(self.classes.start, self.classes.stop, device="cpu")
        copy_rows(rows, ids, zip(self.bounds, (part.detach for part in parts), strict=True))
        return rows


def _read(path: Path) -> Mapping[str, Any]:
    try:
        content = read_file(path, mapped=True)
    except UntrustedError as error:
        raise pickle.UnpicklingError(
            f"{path} needs to unpickle {error.name}, which can run code. If you trust the file, "
            "allow that with torch.serialization.safe_globals."
        ) from None
    is_whole = isinstance(content, Mapping) and {*_STATES, "global_step"} <= content.keys()
    if not is_whole or list(content[_HEAD]) != ["weight"]:
        raise ValueError(
            f"{path} is not a checkpoint of insightface's train_v2.py with PartialFC_V2. Use "
            "load_classes, which takes the class weights of its earlier versions too."
        )
    return content


def _backbone_state(saved: Mapping[str, Any], backbone: nn.Module) -> dict[str, Any]:
    own = ModelState(backbone)
    shapes = [{k: getattr(v, "shape", None) for k, v in s.items()} for s in (saved, own.values)]
    if differing := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise ValueError(
            f"the saved backbone is another network: {differing[:3]} differ in shape, or are in "
            "only one of the two. Pass the network that was trained, without the head."
        )
    return {key: saved[name] for name, key in own.keys.items()}


def _optimizer_state(files: _Files, optimizer: Optimizer, head: ShardedClassifier) -> Any:
    saved = files.own[_OPTIMIZER]
    check_kind(optimizer, saved)
    groups = saved["param_groups"], optimizer.param_groups
    theirs, ours = ([len(group["params"]) for group in each] for each in groups)
    parameters = parameters_by_id(optimizer, saved)
    if theirs != ours or parameters[last := list(parameters)[-1]] is not head.weight:
        raise ValueError(
            f"the saved optimiser has groups of {theirs} parameters, the head's last, and this one "
            f"has {ours}. Build it as insightface does: "
            '[{"params": backbone.parameters()}, {"params": head.parameters()}].'
        )

    def entry(index: int, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if index == last and value.dim():
            return files.own_rows(
                [each[_OPTIMIZER]["state"][last][name] for each in files.contents]
            )
        if value.dim() and value.shape != parameters[index].shape:
            raise ValueError(
                f"the saved {name} of parameter {index} has shape {tuple(value.shape)}, not "
                f"{tuple(parameters[index].shape)}. Give the optimiser the saved order."
            )
        return value.clone()  # the optimiser would keep the mapped file's memory

    state = {i: {n: entry(i, n, v) for n, v in each.items()} for i, each in saved["state"].items()}
    # A moved script that saves `local_state_dict` notes there whose rows the file holds.
    options = [{k: v for k, v in each.items() if k != PLACES} for each in saved["param_groups"]]
    return {"state": state, "param_groups": options}
