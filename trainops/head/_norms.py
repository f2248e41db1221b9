"""AdaFace's measure of a sample's quality: its feature norm, beside the running norms of all."""

import torch
from torch import Tensor

from ..runtime import _torch_private as private
from ._batches import Batches
from ._margins import AdaFace

# The constants of the published implementation.
FIRST = 20.0, 100.0  # the running mean and deviation
_NORM_RANGE = 1e-3, 100.0
_EPSILON = 1e-3


@torch.no_grad()
def quality(
    margin: AdaFace,
    own: Tensor,
    counted: Tensor,
    running: Tensor,
    batches: Batches,
    training: bool,
) -> Tensor:
    """From -1 to 1, for the joined rows. In training it first updates (mean, deviation)."""
    norms = torch.linalg.vector_norm(own.detach().to(running.dtype), dim=1)
    norms = batches.join(norms.where(~norms.isinf(), torch.nan).clamp(*_NORM_RANGE))
    # Backward recomputes a forward under activation checkpointing.
    if training and (torch.compiler.is_compiling() or not private.is_in_backward()):
        count = counted.sum()
        mean = norms.where(counted, 0).sum() / count
        variance = (norms - mean).where(counted, 0).square().sum() / (count - 1)
        batch = torch.stack([mean, variance.sqrt()])
        # An overflow, or a batch of one, leaves them as they are.
        running.copy_(running.lerp(batch, margin.momentum).where(batch.isfinite().all(), running))
    standard = (norms - running[0]) / (running[1] + _EPSILON)
    return (standard * margin.concentration).clamp(-1, 1)
