"""When a 1x1 convolution is folded into the layer after it."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..stages._fold import MOST_INPUTS, MOST_OUTPUTS

# How much of a model is fused.
UNFUSED, FUSED, FOLDED_WHERE_FASTER, ALWAYS_FOLDED = range(4)


def could_win(inputs: int, outputs: int) -> bool:
    """Folding moves fewer bytes of the output, for more products over the input."""
    return inputs <= 256 and outputs >= 4 * inputs and _fits_kernels(inputs, outputs)


def wins(rows: Any, inputs: int, outputs: int) -> bool:
    """From `python -m benchmarks fold_layers`. Below this, its nine launches take longer.

    At 256 inputs it is barely faster, and is taken for the memory.
    """
    least = 8_000_000 if inputs <= 64 else 25_000_000
    return could_win(inputs, outputs) and rows * outputs >= least


def kernels_take(x: Tensor, dtype: torch.dtype, outputs: int) -> bool:
    return (
        x.is_cuda
        and dtype in (torch.float16, torch.bfloat16)
        and x.is_contiguous(memory_format=torch.channels_last)
        and _fits_kernels(x.shape[1], outputs)
        and _has_tensor_cores(x.device)
    )


def output_size(x: Tensor, stride: int) -> tuple[int, int]:
    return (x.shape[2] - 1) // stride + 1, (x.shape[3] - 1) // stride + 1


def count_rows(x: Tensor, stride: int) -> int:
    height, width = output_size(x, stride)
    return x.shape[0] * height * width


def _fits_kernels(inputs: int, outputs: int) -> bool:
    # dx is the difference of two products that grow with the outputs. Past 16 an input, their
    # rounding can be two or three times that of torch's own dx.
    most_outputs = min(MOST_OUTPUTS, 16 * inputs)
    return inputs % 8 == outputs % 8 == 0 and inputs <= MOST_INPUTS and outputs <= most_outputs


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    """Those that take bf16, and asynchronous copies."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def subsample(x: Tensor, stride: int) -> Tensor:
    """What a strided 1x1 convolution reads."""
    if x.is_cuda and type(x) is Tensor:
        return _Subsample.apply(x, stride)
    is_last = x.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    return x[..., ::stride, ::stride].contiguous(memory_format=layout)


class _Subsample(torch.autograd.Function):
    """torch's own slices copy two bytes at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int) -> Tensor:
        ctx.shape, ctx.stride = x.shape, stride
        picked = _wide_pixels(x)[:, ::stride, ::stride].clone(memory_format=torch.contiguous_format)
        return picked.view(x.dtype).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        options: Any = {
            "dtype": dy.dtype,
            "device": dy.device,
            "memory_format": torch.channels_last,
        }
        dx = torch.empty(ctx.shape, **options).zero_()
        if torch.is_grad_enabled():  # autograd does not follow a view in another dtype
            dx[:, :, :: ctx.stride, :: ctx.stride] = dy
        else:
            _wide_pixels(dx)[:, :: ctx.stride, :: ctx.stride] = _wide_pixels(dy)
        return dx, None


def _wide_pixels(image: Tensor) -> Tensor:
    pixels = image.permute(0, 2, 3, 1)
    is_aligned = image.shape[1] * image.itemsize % 16 == image.storage_offset() == 0
    return pixels.view(torch.complex128) if is_aligned and pixels.is_contiguous() else pixels
