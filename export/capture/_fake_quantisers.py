"""Turns the FakeQuantize modules of a model's copy into what they compute once training is over.

Theirs decide on buffers or update them, and some of their ranges have no form in ONNX.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..core._errors import ExportError


def with_frozen_quantisers(model: nn.Module) -> nn.Module:
    for name, module in model.named_modules():
        if all(hasattr(module, part) for part in ("fake_quant_enabled", "scale", "is_per_channel")):
            module.forward = _frozen(name, module)
    return model


def _frozen(name: str, module: Any) -> Any:
    if not module.fake_quant_enabled.item():
        return lambda x: x
    observer, axis = (
        module.activation_post_process,
        module.ch_axis if module.is_per_channel else None,
    )
    low, high = observer.quant_min, observer.quant_max
    codes = (-128, 127) if low < 0 else (0, 255)
    if low < codes[0] or high > codes[1]:
        raise ExportError(f"{name} rounds to codes from {low} to {high}. Train with 8 bits.")
    if hasattr(module, "is_symmetric_quant"):  # the fused kind works out its step on each call
        if not observer.min_val.numel() or not observer.min_val.isfinite().all():
            raise ExportError(f"{name} has seen no data. Load the weights that it was trained to.")
        module(torch.zeros(*[1] * (axis or 0), observer.min_val.numel(), 1))
    if axis is None:
        return partial(_by_tensor, module.scale.item(), int(module.zero_point), low, high, codes)
    return partial(_by_channel, module, axis, low, high, codes)


def _by_tensor(
    step: float, zero: int, low: int, high: int, codes: tuple[int, int], x: torch.Tensor
) -> torch.Tensor:
    if (low, high) != codes:
        x = x.clamp((low - zero) * step, (high - zero) * step)
    return torch.fake_quantize_per_tensor_affine(x, step, zero, *codes)


def _by_channel(
    module: Any, axis: int, low: int, high: int, codes: tuple[int, int], x: torch.Tensor
) -> torch.Tensor:
    steps, zeros = module.scale, module.zero_point
    if (low, high) != codes:
        shape = [-1 if other == axis % x.ndim else 1 for other in range(x.ndim)]
        x = x.clamp(*(((end - zeros) * steps).view(shape) for end in (low, high)))
    return torch.fake_quantize_per_channel_affine(x, steps, zeros, axis, *codes)
