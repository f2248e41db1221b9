"""Stateless batch norm, for people who write their own autograd."""

from .batchnorm._functional import (
    batch_norm_backward,
    batch_norm_forward_inference,
    batch_norm_forward_training,
)

__all__ = ["batch_norm_backward", "batch_norm_forward_inference", "batch_norm_forward_training"]
