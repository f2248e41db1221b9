"""Which steps have their loss in the epilogue. The others take head/_passes.py."""

import torch

from ...runtime._triton import triton_runs
from .._chunks import ALIGNMENT, Projection

# The switch: GPUs such as "sm_90", or "cpu" for the plain stages. Add a GPU only once
# tests/trainops/head/test_epilogue.py has passed on it, and it gains there:
# `python -m benchmarks head` times both paths.
TARGETS: frozenset[str] = frozenset({"sm_90"})
# Multiply-adds in one product. This path costs the host more for each chunk of classes, and below
# this a slow host holds up an eager step for longer than the GPU gains.
SMALLEST_PRODUCT = 1 << 38


def serves(projection: Projection, workspace_bytes: int | None, has_mixed_labels: bool) -> bool:
    changes_logits = projection.soft_cap or projection.ceiling is not None
    if has_mixed_labels or projection.sub_centres > 1 or changes_logits:
        return False
    features, weight = projection.features, projection.weight
    fits = torch.float16 not in (features.dtype, weight.dtype)  # it lacks the range for E
    if features.is_cuda:  # Triton has no fast product for wider types, or for unaligned rows
        fits = fits and features.dtype == torch.bfloat16 and features.shape[1] % ALIGNMENT == 0
    return fits and gains(projection, workspace_bytes) and _is_chosen(features.device)


def gains(projection: Projection, workspace_bytes: int | None) -> bool:
    (rows, width), itemsize = projection.features.shape, projection.features.dtype.itemsize
    cells = rows * projection.weight.shape[0]
    if workspace_bytes is not None:
        cells = min(cells, workspace_bytes // itemsize)
    return cells * width >= SMALLEST_PRODUCT


def target_of(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return device.type
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def takes_kernels(device: torch.device) -> bool:
    """Other devices take the plain stages."""
    return device.type == "cuda"


@torch.compiler.assume_constant_result
def _is_chosen(device: torch.device) -> bool:
    return target_of(device) in TARGETS and (device.type != "cuda" or triton_runs())
