"""Normalising the class weights, as torch ops that the extension's kernels take over."""

import torch
from torch import Tensor

from ..loss._stages import operator
from ..runtime._dtypes import wide

# As in F.normalize, and in csrc/cross_entropy/warps.cuh.
_SMALLEST_NORM = 1e-12


@operator()
def unit_rows(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of length one in `dtype`: under autocast this is the pass that casts them anyway."""
    return (weight / _norms(weight)).to(dtype).contiguous()


@operator("gradient")
def unit_rows_backward(gradient: Tensor, weight: Tensor) -> None:
    """Turns the gradient of the unit rows into that of `weight`, in place."""
    norms = _norms(weight)
    unit = weight / norms
    gradient.copy_((gradient - unit * (unit * gradient).sum(1, keepdim=True)) / norms)


@torch.library.register_fake("_trainops_cross_entropy::unit_rows")
def _(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.new_empty(weight.shape, dtype=dtype)


@torch.library.register_fake("_trainops_cross_entropy::unit_rows_backward")
def _(gradient: Tensor, weight: Tensor) -> None:
    return None


def _norms(weight: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(weight, dim=1, keepdim=True, dtype=wide(weight.dtype))
    return norms.clamp_(min=_SMALLEST_NORM)
