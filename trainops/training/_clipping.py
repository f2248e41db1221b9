"""Gradient clipping whose norm covers every shard of a head."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..head._classifier import heads_of
from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from ..runtime._groups import stack_ranks


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Iterable[nn.Module], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """torch's `clip_grad_norm_` as one process would see it: the norm covers every shard.

    Call it on every rank. It returns the norm before clipping, which is the same on all.
    """
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}.")
    modules = [model] if isinstance(model, nn.Module) else list(model)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError("pass the model or a list of modules: parameters do not show their shards.")
    model = nn.ModuleList(modules)
    others = {p: p.grad for p in model.parameters() if p.grad is not None}
    parts, norms = [], []
    for head in heads_of(model):
        parts.append([others.pop(p) for p in head.parameters() if p in others])
        norm = _norm(parts[-1], norm_type).to(head.weight.device, wide(head.weight.dtype))
        norms.append(_norm([stack_ranks(norm, head._checked_group())], norm_type))
    if others:
        parts.append(list(others.values()))
        norms.append(_norm(parts[-1], norm_type))
    total = _norm(norms, norm_type)
    if max_norm != math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradients in filter(None, parts):
            private.foreach_mul_([_stored_values(g) for g in gradients], factor)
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
