"""An engine reads raw memory. So each input is converted to what it expects there, or refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...core._errors import ExportError, explained
from ...engine._profile import profile_shapes
from ...report import TensorSpec

_ALIGNMENT = 256  # what TensorRT asks of device pointers


def prepare_feeds(
    in_order: Sequence[Any],
    by_name: Mapping[str, Any],
    inputs: Sequence[TensorSpec],
    profile: Mapping[str, Sequence[int]],
) -> dict[str, torch.Tensor]:
    names = [spec.name for spec in inputs]
    feeds = {**dict(zip(names, in_order, strict=False)), **by_name}
    if feeds.keys() != set(names) or len(in_order) + len(by_name) != len(names):
        raise ExportError(f"The engine takes one value for each of {names}.")
    return {spec.name: _prepare(feeds[spec.name], spec, profile) for spec in inputs}


def _prepare(given: Any, spec: TensorSpec, profile: Mapping[str, Sequence[int]]) -> torch.Tensor:
    with explained(f"The input {spec.name!r} is not an array of numbers"):
        tensor = given.detach() if isinstance(given, torch.Tensor) else _from_numpy(given)
    smallest, _, largest = profile_shapes(spec, profile)
    limits = zip(smallest, tensor.shape, largest, strict=False)
    if tensor.ndim != len(spec.shape) or not all(low <= n <= high for low, n, high in limits):
        raise ExportError(
            f"The input {spec.name!r} has shape {list(tensor.shape)}, but the engine takes "
            f"{smallest} to {largest}. Reorder or split it, or build with wider ranges."
        )

    device = "cuda" if tensor.is_cuda else "cpu"  # The engine is on the current GPU.
    converted = tensor.to(device, getattr(torch, spec.dtype)).contiguous()
    if converted.dtype != tensor.dtype and not _survived(tensor.to(device), converted):
        raise ExportError(
            f"The input {spec.name!r} holds {tensor.dtype} values that do not fit the engine's "
            f"{spec.dtype}. Convert it yourself, if that is meant."
        )
    # torch ignores the stride of an axis of size 1, as in batch[:, 0]. The runner does not.
    strides = torch.empty_like(
        converted, device="meta", memory_format=torch.contiguous_format
    ).stride()
    is_aligned = not (converted.is_cuda and converted.data_ptr() % _ALIGNMENT)
    is_plain = is_aligned and converted.stride() == strides and not converted.storage_offset()
    if is_plain and not converted.is_inference():
        return converted
    return converted.clone(memory_format=torch.contiguous_format)


def _from_numpy(given: Any) -> torch.Tensor:
    array = np.asarray(given)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _survived(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Floats may round. Nothing may overflow, wrap around or lose its fraction."""
    if before.is_complex():
        return False
    if after.is_floating_point():
        return torch.equal(before.isfinite(), after.isfinite())
    return torch.equal(before.double(), after.double())
