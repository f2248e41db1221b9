"""The max pools that the kernels can take up after a layer's activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Pool(NamedTuple):
    """Square windows at a stride of 2."""

    size: int
    padding: int
    ceil_mode: int

    def fits_kernels(self, x: Tensor) -> bool:
        return (
            x.dim() == 4
            and 0 < x.numel() < 1 << 31
            and min(x.shape[2:]) + 2 * self.padding >= self.size
        )


def max_pool(y: Tensor, pool: Pool | None) -> Tensor:
    if pool is None:
        return y
    return F.max_pool2d(y, pool.size, 2, pool.padding, ceil_mode=bool(pool.ceil_mode))


def as_pool(function: object, options: Sequence[Any], named: dict[str, Any]) -> Pool | None:
    """The pool, if we can fuse `function(input, *options, **named)`."""
    # torch hands on the kernel size by position and all the rest by name.
    if function is not F.max_pool2d or len(options) != 1:
        return None
    size, padding = _side(options[0]), _side(named.get("padding", 0))
    stride, dilation = _side(named.get("stride") or options[0]), _side(named.get("dilation", 1))
    ceil_mode = named.get("ceil_mode", False)
    if size in (2, 3) and padding in (0, 1) and (stride, dilation) == (2, 1):
        return Pool(size, padding, int(ceil_mode)) if isinstance(ceil_mode, bool) else None
    return None


def _side(value: object) -> int | None:
    if isinstance(value, tuple | list) and len(value) in (1, 2) and value[0] == value[-1]:
        value = value[0]
    return value if isinstance(value, int) else None
