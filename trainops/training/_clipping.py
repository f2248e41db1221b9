"""Gradient clipping whose norm covers every shard of a head."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..head.shards._holders import splits_of
from ..head.shards._split import Split
from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from ..runtime._groups import stack_ranks


def clip_grad_norm_(
    model: nn.Module | Iterable[nn.Module], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """torch's `clip_grad_norm_` as one process would see it: the norm covers every shard.

    Call it on every rank. It returns the norm before clipping, which is the same on all.
    """
    modules = [model] if isinstance(model, nn.Module) else list(model)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError("pass the model or a list of modules: parameters do not show their shards.")
    model = nn.ModuleList(modules)
    return clip_parameters(model.parameters(), splits_of(model), max_norm, norm_type)


@torch.no_grad()
def clip_parameters(
    parameters: Iterable[Tensor], splits: dict[Tensor, Split], max_norm: float, norm_type: float
) -> Tensor:
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}.")
    # A norm can be taken at once only of gradients that are laid out over the ranks alike.
    sharded: dict[Split, list[Tensor]] = {}
    by_mesh: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if (split := splits.get(parameter)) is not None:
            sharded.setdefault(split, []).append(parameter)
        elif (gradient := parameter.grad) is not None:
            by_mesh.setdefault(getattr(gradient, "device_mesh", None), []).append(gradient)
    parts = list(by_mesh.values())
    norms = [_norm(gradients, norm_type) for gradients in parts]
    for split, own in sharded.items():
        parts.append([parameter.grad for parameter in own if parameter.grad is not None])
        norm = _norm(parts[-1], norm_type).to(own[0].device, wide(own[0].dtype))
        norms.append(_norm([stack_ranks(norm, split.group())], norm_type))
    total = _norm(norms, norm_type)
    if max_norm != math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradients in filter(None, parts):
            if hasattr(gradients[0], "device_mesh"):
                gradients = [gradient.to_local() for gradient in gradients]  # type: ignore[attr-defined]
            values = [_stored_values(gradient) for gradient in gradients]
            private.foreach_mul_(values, factor.to(values[0].device))
    return total


def _stored_values(gradient: Tensor) -> Tensor:
    return private.sparse_entries(gradient)[1] if gradient.is_sparse else gradient


def _summed_values(gradient: Tensor) -> Tensor:
    """Accumulated steps may name a row twice. `coalesce` would wait for the GPU to count them."""
    if not gradient.is_sparse:
        return gradient
    if gradient.sparse_dim() != 1:
        return gradient.coalesce().values()
    (rows,), values = private.sparse_entries(gradient)
    return torch.zeros_like(values).index_add_(
        0, torch.searchsorted(rows.sort().values, rows), values
    )


def _norm(tensors: Iterable[Tensor], norm_type: float) -> Tensor:
    norm = nn.utils.get_total_norm(
        [v for v in map(_summed_values, tensors) if v.numel()], norm_type
    )
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # under FSDP
