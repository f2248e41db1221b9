"""Joins the checkpoints that several ranks saved of one model."""

from collections.abc import Sequence
from typing import Any

import torch

from ..core._errors import ExportError, listing
from ..core._files import PathLike
from ..core._statistics import check_statistics

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def pooled(
    states: list[dict[str, Any]], paths: Sequence[PathLike]
) -> tuple[dict[str, Any], list[str]]:
    """One state, and notes. Ranks count equally, as they do in data-parallel training."""
    state, layers = dict(states[0]), []
    if len(states) == 1:
        return state, []
    for other, path in zip(states[1:], paths[1:], strict=True):
        differing = [
            key
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and not key.endswith(_STATISTICS)
            if not torch.equal(value.nan_to_num(), other.get(key, value).nan_to_num())
        ]
        if differing:
            raise ExportError(
                f"{paths[0]} and {path} differ in {listing(differing)}, so they are not ranks of "
                "one training step. Give one of them. Save a sharded head with "
                "trainops.save_checkpoint."
            )
    for prefix in (
        key.removesuffix("running_mean") for key in state if key.endswith("running_mean")
    ):
        keys = f"{prefix}running_mean", f"{prefix}running_var"
        if keys[1] not in state:
            continue
        means, variances = (torch.stack([s[key].double() for s in states]) for key in keys)
        for mean, variance, path in zip(means, variances, paths, strict=True):
            arrays = {"running mean": mean.numpy(), "running variance": variance.numpy()}
            check_statistics(f"{prefix[:-1]} in {path}", arrays)
        if (means != means[0]).any() or (variances != variances[0]).any():
            state[keys[0]] = means.mean(0)
            state[keys[1]] = variances.mean(0) + means.var(0, correction=0)
            layers.append(prefix[:-1])
    if not layers:
        return state, [f"The running statistics of all {len(states)} ranks agree."]
    return state, [
        f"The {len(states)} ranks' running statistics differ in {listing(layers)}. "
        "They were pooled by moments."
    ]
