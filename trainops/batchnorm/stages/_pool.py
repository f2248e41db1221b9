"""The max pools that the kernels can take up after a layer's activation."""

from typing import NamedTuple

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
