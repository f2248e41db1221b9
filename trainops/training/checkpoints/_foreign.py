"""Starts a head from class weights that other code trained."""

import os
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...head._classifier import ShardedClassifier
from ...head.shards._shard import Shard
from ...storage._files import as_damage, check_checksums, read_file
from ...storage._pickles import UntrustedError
from ._class_maps import ClassMap, as_old_ids, copy_rows

_PathLike = str | os.PathLike[str]
# What the versions of insightface's arcface_torch write on each rank.
_RANK_FILES = re.compile(
    r"rank[_:](\d+)_softmax_weight\.pt|softmax_fc_gpu_(\d+)\.pt|checkpoint_gpu_(\d+)\.pt"
)


def load_classes(
    head: ShardedClassifier,
    source: Tensor | nn.Module | _PathLike | Sequence[_PathLike],
    class_map: ClassMap | None = None,
) -> None:
    """Copies this rank's classes from `source` into `head`. It runs no code from a file.

    Args:
        source: a whole (classes, in_features) weight, or a module with one, such as `nn.Linear`.
            Or insightface's folder with a file for each rank, or such files in class order.
        class_map: as in `load_checkpoint`.
    """
    files: list[Path] = []
    if isinstance(source, Tensor):
        parts = [{"weight": source}]
    elif isinstance(source, nn.Module):
        parts = [_rows_in(source.state_dict(), type(source).__name__)]
    else:
        files = rank_files(source)
        parts = [_read(path) for path in files]
    for part in parts:
        _check_fit(part, head)
    bounds = [range(*pair) for pair in pairwise([0, *accumulate(len(p["weight"]) for p in parts)])]
    total = bounds[-1].stop
    if class_map is None and total != head.num_classes:
        raise ValueError(
            f"the source has {total} classes, but the head has {head.num_classes}. Check that no "
            "rank's file is missing, or pass a class_map."
        )
    ids = as_old_ids(torch.arange(total) if class_map is None else class_map, head.num_classes)
    if ids.max() >= total:
        raise ValueError(f"class_map names class {int(ids.max())}, but the source has {total}.")
    own_ids = head._split().own_rows(ids)
    for path, rows in zip(files, bounds, strict=False):
        if zipfile.is_zipfile(path) and ((own_ids >= rows.start) & (own_ids < rows.stop)).any():
            with as_damage(f"{path} is damaged"):
                check_checksums(path)
    for name in parts[0]:
        shards = [(b, part[name].detach) for b, part in zip(bounds, parts, strict=True)]
        copy_rows(getattr(head, name), own_ids, shards)


def _check_fit(part: dict[str, Tensor], head: ShardedClassifier) -> None:
    weight, width = part["weight"], head.weight.shape[1]
    if isinstance(weight, Shard):
        raise ValueError("the source holds one rank's classes. Pass head.gather() for it.")
    if weight.shape[1:] != (width,) or not weight.is_floating_point():
        raise ValueError(
            f"the source's weight is {weight.dtype} of shape {tuple(weight.shape)}, but the head "
            f"needs floats of shape (classes, {width}). Transpose one with a column for each class."
        )
    if "bias" in part and head.bias is None:
        raise ValueError(
            "the source has a bias, and the head has none. Give the head bias=True, or pass the "
            "source's weight alone."
        )
    if "bias" not in part and head.bias is not None:
        part["bias"] = weight.new_zeros(len(weight))


def rank_files(source: _PathLike | Sequence[_PathLike]) -> list[Path]:
    """In rank order wherever their names tell it: sorting puts rank 10 before rank 2."""
    if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        paths = [path for path in folder.iterdir() if _RANK_FILES.fullmatch(path.name)]
    else:
        given = [source] if isinstance(source, str | os.PathLike) else source
        paths = [Path(path).expanduser() for path in given]
    if not paths:
        raise FileNotFoundError(
            f"{source} holds no rank_N_softmax_weight.pt, softmax_fc_gpu_N.pt or "
            "checkpoint_gpu_N.pt. Name the files, or use load_checkpoint for one of trainops."
        )
    matches = [match for path in paths if (match := _RANK_FILES.fullmatch(path.name))]
    if len(matches) < len(paths):
        return paths
    ranks = [int("".join(match.groups(""))) for match in matches]
    if sorted(ranks) != list(range(len(ranks))):
        raise ValueError(
            f"there must be one file for each rank from 0 on, but the ranks are {sorted(ranks)}. "
            "Name the files of one save."
        )
    return [path for _, path in sorted(zip(ranks, paths, strict=True))]


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return _rows_in(read_file(path, mapped=True), str(path))  # a rank reads only its own
    except UntrustedError as error:
        raise pickle.UnpicklingError(
            f"{path} needs to unpickle {error.name}, which can run code. If you trust the file, "
            "load it yourself and pass the weight."
        ) from None


def _rows_in(content: Any, name: str) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {"weight": content}
    state = content if isinstance(content, Mapping) else {}
    state = state.get("state_dict_softmax_fc", state)
    # Without sampling, one version of insightface has only the second.
    weight = state.get("weight", state.get("weight_activated"))
    if weight is None:
        raise ValueError(f"{name} holds no class weights, only {list(state)[:5]}.")
    return {"weight": weight} | ({"bias": state["bias"]} if "bias" in state else {})
