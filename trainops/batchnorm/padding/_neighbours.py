"""torch's layers that read across positions. In a block, none of them sees the padding.

They get a `forward` of their own, not a hook: torch.compile does not notice a hook that is added
later. It stays after the block, for a checkpoint's recomputation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...runtime._dtypes import wide
from ._mask import Fit, Mask
from ._reach import Reach

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d
_AVERAGE_POOLS = nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d
_ADAPTIVE_AVERAGES = nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d


class MaskedForward(Reach):
    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.earlier = vars(module).get("forward")
        # Another forward may pad or slice by itself, so its options do not tell its lengths.
        self.is_torchs = type(module).forward.__module__.startswith("torch.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (mask := self.mask()) is not None:
            x = args[0] if args else next(iter(kwargs.values()))
            if (fit := mask.fit(x, self.name)) is not None:
                named = kwargs if args else dict(list(kwargs.items())[1:])
                return self.run(mask, fit, x, *args[1:], **named)
            # Else it would read the padding, or get the mask whenever two lengths are equal.
            if self.pads() and any(size != 1 for size in x.shape[2:]):
                raise ValueError(mask.misfit(x, self.name))
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, mask: Mask, fit: Fit, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def pads(self) -> bool:
        padding = getattr(self.module, "padding", 0)
        return padding != "valid" and any((padding,) if isinstance(padding, int) else padding)

    def refuse(self, cause: str) -> None:
        raise ValueError(
            f"{self.name!r} {cause}, so its output depends on the padding. To accept that, leave "
            "it out with trainops.masked(layer, None) inside the block."
        )


class _Window(MaskedForward):
    """It sees in the padding what it pads with itself, and the mask follows it to its output."""

    def run(self, mask: Mask, fit: Fit, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, real = self.module, mask.on(x, fit).unsqueeze(1)
        if self.is_torchs and not isinstance(layer, _TRANSPOSED):
            axes = list(range(2 - x.dim(), 0))  # from the end: a pool also takes no batch dimension
            self._check([axes[axis] for axis in fit.axes])
            mask.follow(fit, [self._step(axis) for axis in axes])
        if not isinstance(layer, _MAX_POOLS):
            return self.forward(x.where(real, 0), *args, **kwargs)
        lowest = torch.finfo(x.dtype).min
        result = self.forward(x.where(real, lowest), *args, **kwargs)
        y = result[0] if layer.return_indices else result
        y = y.where(y != lowest, 0)  # which would overflow in the next layer
        return (y, result[1]) if layer.return_indices else y

    def _option(self, name: str, axis: int) -> Any:
        value = getattr(self.module, name, 1)
        return value if isinstance(value, int | str) else value[max(axis, -len(value))]

    def _step(self, axis: int) -> tuple[int, int]:
        stride, padding = self._option("stride", axis), self._option("padding", axis)
        span = self._option("dilation", axis) * (self._option("kernel_size", axis) - 1)
        if isinstance(padding, str):
            return stride, 0 if padding == "same" else span
        if getattr(self.module, "ceil_mode", False):  # no window starts in the pool's own padding
            return stride, max(span + 1 - stride - 2 * padding, -padding)
        return stride, span - 2 * padding

    def _check(self, axes: list[int]) -> None:
        layer = self.module
        pads = any(self._option("padding", axis) not in (0, "valid") for axis in axes)
        if pads and getattr(layer, "padding_mode", "zeros") != "zeros":
            self.refuse(f"has padding_mode={layer.padding_mode!r}")
        is_average = isinstance(layer, _AVERAGE_POOLS)
        if is_average and (layer.ceil_mode or (pads and not layer.count_include_pad)):
            self.refuse("divides its last window by the number of positions in it")


class _GroupNorm(MaskedForward):
    def run(self, mask: Mask, fit: Fit, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, real = self.module, mask.on(x, fit).unsqueeze(1).unsqueeze(1)
        groups = x.to(wide(x.dtype)).unflatten(1, (layer.num_groups, -1))
        dims = list(range(2, groups.dim()))
        centred = groups.where(real, 0)
        centred = (centred - _mean(centred, real, dims)).where(real, 0)
        y = (centred * (_mean(centred.square(), real, dims) + layer.eps).rsqrt()).flatten(1, 2)
        by_channel = [-1] + [1] * (x.dim() - 2)
        y = y if layer.weight is None else y * layer.weight.view(by_channel)
        y = y if layer.bias is None else y + layer.bias.view(by_channel)
        is_widened = x.is_cuda and torch.is_autocast_enabled("cuda")  # as torch's own is
        return y if is_widened else y.to(x.dtype)


class _AdaptiveAverage(MaskedForward):
    def run(self, mask: Mask, fit: Fit, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        real, dims = mask.on(x, fit).unsqueeze(1), [2 + axis for axis in fit.axes]
        size = self.module.output_size
        sizes = [size if isinstance(size, int) else size[axis + 2 - x.dim()] for axis in fit.axes]
        if any(each not in (1, None) for each in sizes):
            self.refuse("divides the whole length into parts")
        dims = [dim for dim, each in zip(dims, sizes, strict=True) if each == 1]
        if dims:
            x = _mean(x.where(real, 0), real, dims).to(x.dtype)
        return self.forward(x)


def _mean(values: Tensor, real: Tensor, dims: list[int]) -> Tensor:
    """Over the real positions, of values that are zero at the others."""
    share = real.to(wide(values.dtype)).mean(dims, keepdim=True)
    return values.mean(dims, keepdim=True, dtype=share.dtype) / share.where(share > 0, 1)


def masked_forward(module: nn.Module) -> MaskedForward | None:
    """The module's, which it gets now if it needs one."""
    own = vars(module).get("forward")
    if isinstance(own, MaskedForward) and own.module is module:
        return own
    if (kind := _kind_for(module)) is None:
        return None
    vars(module)["forward"] = made = kind(module)
    return made


def restore_forward(module: nn.Module) -> None:
    if isinstance(own := vars(module).get("forward"), MaskedForward):
        del vars(module)["forward"]
        if own.earlier is not None:
            vars(module)["forward"] = own.earlier


def _kind_for(module: nn.Module) -> type[MaskedForward] | None:
    if isinstance(module, _CONVOLUTIONS):
        adds_positions = not isinstance(module.padding, str) and any(module.padding)
        return _Window if adds_positions or {*module.kernel_size, *module.stride} != {1} else None
    if isinstance(module, _TRANSPOSED + _MAX_POOLS + _AVERAGE_POOLS):
        return _Window
    if isinstance(module, _ADAPTIVE_AVERAGES):
        return _AdaptiveAverage
    return _GroupNorm if type(module).forward is nn.GroupNorm.forward else None
