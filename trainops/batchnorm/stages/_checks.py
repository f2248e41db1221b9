"""The checks on what users pass."""

import torch
from torch import Tensor

from ...runtime import _torch_private as private


def is_untraced(x: Tensor) -> bool:
    """Whether x has real memory and no tracer is watching, so that the kernels may take it."""
    return type(x) is Tensor and not private.is_transformed()


def check_input(x: Tensor, channels: int) -> None:
    if x.dim() < 2 or x.shape[1] != channels:
        raise ValueError(
            f"SyncBN expects an input of shape (batch, {channels}, ...), not {tuple(x.shape)}. "
            "Channels are dimension 1 in every memory format."
        )
    if not x.is_floating_point():
        raise TypeError(f"SyncBN needs a floating-point input, not {x.dtype}. Call .float() on it.")


def fit_residual(residual: Tensor, x: Tensor) -> Tensor:
    """`residual` in the shape and dtype of x."""
    if residual.shape != x.shape:
        try:
            residual = residual.expand_as(x)
        except RuntimeError:
            raise ValueError(
                f"the residual has shape {tuple(residual.shape)}, which does not broadcast to the "
                f"input's {tuple(x.shape)}."
            ) from None
    return residual if residual.dtype == x.dtype else residual.to(x.dtype)


def check_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"the mask must be a bool tensor, True at real positions, not {kind}.")
    shape = x.shape[0], *x.shape[2:]
    if mask.shape != shape or mask.device != x.device:
        raise ValueError(
            f"the mask must have the input's shape without its channels, {shape}, and be on "
            f"{x.device}. It has shape {tuple(mask.shape)} and is on {mask.device}."
        )


def check_count(count: float) -> None:
    if count == 1:
        raise ValueError(
            "SyncBN needs more than 1 value per channel over all ranks: use a larger batch or "
            "eval()."
        )
