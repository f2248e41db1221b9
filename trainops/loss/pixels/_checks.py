"""What the pixel loss refuses, before any rank exchanges."""

from numbers import Integral

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ...runtime import _torch_private as private
from .._sharded import check_floats

_LONGEST_SIDE = 1 << 20  # as in csrc/pixels/kernels.h


def check_tensors(logits: Tensor, target: Tensor, confusion: Tensor | None) -> None:
    for name, given in ("logits", logits), ("target", target):
        if not isinstance(given, Tensor):
            raise TypeError(
                f"{name} must be a tensor, not {type(given).__name__}. "
                "If the model has several outputs, take the loss of each."
            )
    check_floats("logits", logits)
    if not torch.compiler.is_compiling() and (
        private.is_in_torch_func() or unpack_dual(logits).tangent is not None
    ):
        raise NotImplementedError(
            "pixel_cross_entropy does not work under torch.func or forward-mode autograd. "
            "Use F.interpolate and F.cross_entropy there."
        )
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"target must hold integer class indices, not {target.dtype}. Convert it with .long()."
        )
    if not 3 <= logits.dim() <= 5:
        raise ValueError(
            f"logits must be (N, classes, ...) with one to three sides, not {tuple(logits.shape)}."
        )
    if target.dim() != logits.dim() - 1 or target.shape[0] != logits.shape[0]:
        has_channel = target.dim() == logits.dim() and target.shape[1] == 1
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} need a target of {logits.shape[0]} pictures "
            f"with {logits.dim() - 2} sides, not of shape {tuple(target.shape)}."
            + (" Pass target.squeeze(1)." if has_channel else "")
        )
    classes = logits.shape[1]
    if classes < 2:
        raise ValueError(
            f"logits need at least 2 classes along dimension 1, not {classes}. "
            "For a single map, use F.binary_cross_entropy_with_logits."
        )
    for size in *logits.shape[1:], *target.shape[1:]:
        if not 1 <= size <= _LONGEST_SIDE:
            raise ValueError(
                f"the classes and each side must number 1 to {_LONGEST_SIDE:,}, but logits are "
                f"{tuple(logits.shape)} and target is {tuple(target.shape)}. "
                "Only the batch may be empty or longer."
            )
    if target.device != logits.device:
        raise ValueError(f"target is on {target.device}, but logits are on {logits.device}.")
    if confusion is not None and not (
        isinstance(confusion, Tensor)
        and confusion.shape == (classes, classes)
        and confusion.dtype == torch.int64
        and confusion.device == logits.device
        and confusion.is_contiguous()
    ):
        raise ValueError(
            "confusion is a contiguous matrix that the counts are added to. Make it with "
            f"torch.zeros({classes}, {classes}, dtype=torch.int64, device='{logits.device}')."
        )


def check_options(
    weight: Tensor | None, ignore_index: int, label_smoothing: float, hardest: int | float | None
) -> None:
    if weight is not None and not isinstance(weight, Tensor):
        raise TypeError(
            f"weight must be a tensor on the logits' device, not {type(weight).__name__}."
        )
    if not isinstance(ignore_index, int | Integral):
        raise TypeError(f"ignore_index must be one whole number, not {ignore_index!r}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
    if isinstance(hardest, float):
        is_valid = 0 < hardest <= 1
    else:
        is_count = isinstance(hardest, int | Integral) and not isinstance(hardest, bool)
        is_valid = hardest is None or (is_count and hardest >= 1)
    if not is_valid:
        raise ValueError(
            "hardest must be a number of pixels (an int from 1) or a share of them (a float above "
            f"0, up to 1.0), not {hardest!r}."
        )
