"""Finds a model's weights in a checkpoint, and loads all of them or none."""

import fnmatch
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..core._errors import ExportError, explained, listing
from ..core._files import PathLike
from ._ranks import pooled
from ._tensors import open_checkpoint

State = dict[str, Any]

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_COUNTERS = ("num_batches_tracked", "n_averaged")  # inference reads neither
_AVERAGED = re.compile(r"(?<![a-zA-Z])(?:ema|swa|averaged)(?![a-z])|Ema|EMA")
_SWAPPED = (
    "OpenMMLab saves the averaged weights as the model's own, and the raw ones under 'ema'. "
    "--ema takes the averaged ones."
)
_LIGHTNING_RAW = "current_model_state."
_LIGHTNING = (
    "Lightning's WeightAveraging saves the averaged weights as 'state_dict', and the raw ones as "
    "'current_model_state'. --ema takes the averaged ones."
)


def load_weights(
    model: torch.nn.Module | torch.export.ExportedProgram,
    weights: PathLike | Sequence[PathLike],
    *,
    ema: bool = False,
    key: str | None = None,
    allow_pickle: bool = False,
    skip: str | Sequence[str] = (),
) -> list[str]:
    """Loads a checkpoint strictly, wherever in it the weights lie. Returns notes for the user.

    Args:
        weights: A file, or the folder of a distributed checkpoint or of sharded safetensors.
            Or one file for each rank, whose running statistics are pooled if they differ.
        ema: Take the averaged weights.
        key: Where the weights lie, like "teacher", if the checkpoint holds several sets.
        allow_pickle: Load a file that needs arbitrary unpickling, which can run any code.
        skip: Entries that the model lacks, to leave out: like "head" or "*total_ops".
    """
    paths = [weights] if isinstance(weights, str | os.PathLike) else weights
    if not paths:
        raise ExportError("Name at least one checkpoint.")
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    patterns = [skip] if isinstance(skip, str) else list(skip)
    expected, states, notes = model.state_dict(), [], []
    for path in (Path(path).expanduser() for path in paths):
        stored, fetch = open_checkpoint(path, allow_pickle)
        stored, swapped = _without_mmlab_layout(stored, expected)
        candidates = _candidates(stored, expected)
        if key is None and any(prefix.startswith(_LIGHTNING_RAW) for prefix in candidates):
            candidates = [p for p in candidates if p.startswith(_LIGHTNING_RAW) != ema]
            notes.append(_LIGHTNING)
            stored_as_ema = False
        else:
            stored_as_ema = ema != swapped
        if swapped and key is None:
            notes.append(_SWAPPED)
        prefix = _choose(candidates, path, stored_as_ema, key)
        state, skipped = _extract(stored, expected, prefix, candidates, path, patterns)
        states.append(fetch(state))
        if skipped:
            notes.append(f"Skipped in the checkpoint: {listing(skipped, 20)}.")
        if len(candidates) > 1 or is_averaged(prefix):
            notes.append(f"Took the weights {_place(prefix)}, of: {_places(candidates)}.")
    state, pooling_notes = pooled(states, paths)
    with explained(f"The model refuses the weights in {paths[0]}"):
        model.load_state_dict(expected | state)
    return list(dict.fromkeys(notes)) + pooling_notes


def is_averaged(name: str) -> bool:
    return bool(_AVERAGED.search(name))


def _without_mmlab_layout(stored: State, expected: State) -> tuple[State, bool]:
    """Two plain sets of weights, and whether the one named "ema" holds the raw ones."""
    if "ema_state_dict.steps" in stored:  # mmengine
        return {key: value for key, value in stored.items() if key != "ema_state_dict.steps"}, True
    flat = {f"ema_{_plain(key).replace('.', '_')}" for key in expected} - set(expected)
    copies = {
        _parts(key)[-1]: key for key in stored if _parts(key)[-1:] and _parts(key)[-1] in flat
    }
    if not copies:
        return stored, False
    plain = {key: value for key, value in stored.items() if key not in copies.values()}  # mmcv
    prefix, other = _candidates(plain, expected)[0], {}
    for key in (key for key in plain if _plain(key).startswith(prefix)):
        name = _plain(key).removeprefix(prefix)
        other[f"ema.{name}"] = stored[copies.get(f"ema_{name.replace('.', '_')}", key)]
    return plain | other, True


def _parts(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in _WRAPPERS]


def _plain(key: str) -> str:
    return ".".join(_parts(key))


def _candidates(stored: State, expected: State) -> list[str]:
    """The prefixes under which most of the model's keys appear. Each ends in a dot, or is empty."""
    wanted = {_plain(key) for key in expected if not key.endswith(_COUNTERS)}
    hits: Counter[str] = Counter()
    for key in stored:
        parts = _parts(key)
        for cut in range(len(parts)):
            if ".".join(parts[cut:]) in wanted:
                hits["".join(f"{part}." for part in parts[:cut])] += 1
    best = min(max(hits.values(), default=0), len(wanted))
    return [prefix for prefix, count in hits.items() if count >= best] or [""]


def _choose(candidates: list[str], path: Path, ema: bool, key: str | None) -> str:
    if key is not None:
        wanted = f"{_plain(key)}.".lstrip(".")
        inside = [prefix for prefix in candidates if f".{wanted}" in f".{prefix}"]
        chosen = [wanted] if wanted in candidates else inside
        if not chosen:
            raise ExportError(f"{path} has no such weights under {key!r}: {_places(candidates)}.")
    else:
        chosen = [prefix for prefix in candidates if is_averaged(prefix) == ema]
        if ema and not chosen:
            raise ExportError(
                f"{path} has no whole set of EMA weights, only: {_places(candidates)}. "
                "Leave out --ema, or name the set with --weights-key."
            )
    chosen = chosen or candidates
    if len(chosen) > 1:
        raise ExportError(
            f"{path} holds several sets of weights: {_places(chosen)}. "
            "Choose one with --weights-key."
        )
    return chosen[0]


def _extract(
    stored: State, expected: State, prefix: str, others: list[str], path: Path, skip: list[str]
) -> tuple[State, list[str]]:
    siblings = tuple(other for other in others if other != prefix and other.startswith(prefix))
    offered = defaultdict(list)  # wrappers aside, two keys may read alike: they pair up in order
    for key in stored:
        if _plain(key).startswith(prefix) and not _plain(key).startswith(siblings):
            offered[_plain(key).removeprefix(prefix)].append(key)
    state = {key: stored[offered[_plain(key)].pop(0)] for key in expected if offered[_plain(key)]}

    # safetensors stores tied weights once.
    tied = {_identity(expected[key]): value for key, value in state.items()}
    state = {key: tied[_identity(t)] for key, t in expected.items() if _identity(t) in tied} | state
    extra = {k: name for name, keys in offered.items() for k in keys if not k.endswith(_COUNTERS)}
    skipped = [key for key, name in extra.items() if _matches(name, skip) or _matches(key, skip)]
    problems = {
        "missing": [key for key in expected if key not in state and not key.endswith(_COUNTERS)],
        "unexpected": sorted(extra.keys() - skipped),
        "of another shape": [
            f"{key} is {list(value.shape)}, not {list(expected[key].shape)}"
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and not key.endswith(("_extra_state", *_COUNTERS))
            if value.shape != expected[key].shape
        ],
        "of another type": [
            f"{key} is {str(value.dtype).removeprefix('torch.')}"
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and not key.endswith(("_extra_state", *_COUNTERS))
            if _is_quantised(value) and not _is_quantised(expected[key])
        ],
    }
    found = [f"{len(keys)} {what} ({listing(keys)})" for what, keys in problems.items() if keys]
    if found:
        fix = "Check the model's name and arguments."
        if problems["of another type"]:
            fix = "Quantised weights mean nothing without their scales: give the float checkpoint."
        elif len(found) == 1 and problems["unexpected"]:
            fix += " If they are no part of it, name them with --skip-keys."
        raise ExportError(f"The weights in {path} do not fit the model: {'; '.join(found)}. {fix}")
    return state, skipped


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, p) or fnmatch.fnmatchcase(key, f"{p}.*") for p in patterns)


def _is_quantised(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() == 1


def _identity(value: Any) -> object:
    is_stored = isinstance(value, torch.Tensor) and value.numel()
    return (value.data_ptr(), value.shape, value.stride()) if is_stored else id(value)


def _place(prefix: str) -> str:
    return f"under {prefix[:-1]!r}" if prefix else "at the top level"


def _places(prefixes: list[str]) -> str:
    return listing([repr(prefix[:-1]) if prefix else "the top level" for prefix in prefixes], 6)
