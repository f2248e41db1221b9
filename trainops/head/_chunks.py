"""A shard's logits, one chunk of classes at a time."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..runtime._dtypes import wide
from ._batches import Batches
from ._margins import Margin
from ._unit_rows import unit_rows

# Matrix products are fastest on whole tiles. They take five times as long where the number of
# classes is no multiple of 8, so a wide chunk leaves its ragged end to one of its own.
_TILE = 256
_ALIGNMENT = 8
_WIDE = 4 * _TILE


@dataclass(frozen=True)
class Projection:
    features: Tensor  # (rows, in_features), in the dtype of the products
    weight: Tensor  # (classes, in_features), in the parameter's dtype
    bias: Tensor | None
    normalise: bool

    @classmethod
    def of(
        cls,
        own_features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        margin: Margin | None,
        dtype: torch.dtype,
        batches: Batches,
    ) -> "Projection":
        """Of all ranks' features. Under a margin, they take the length of its scale."""
        if margin is not None:
            own_features = unit_rows(own_features, wide(dtype)).mul_(margin.scale)
        return cls(batches.join(own_features.to(dtype)), weight, bias, margin is not None)

    def chunks(self, workspace_bytes: int | None) -> list[slice]:
        """Runs of classes that fit the workspace. The first is the widest."""
        classes, width = len(self.weight), self._chunk_width(workspace_bytes)
        starts = list(range(0, max(classes, 1), width))
        last = classes - starts[-1]
        if last % _ALIGNMENT and last > _WIDE:
            starts.append(classes - last % _TILE)
        return [slice(*bounds) for bounds in pairwise([*starts, classes])]

    def _chunk_width(self, workspace_bytes: int | None) -> int:
        (rows, in_features), dtype = self.features.shape, self.features.dtype
        copies_weight = self.normalise or self.weight.dtype != dtype
        class_bytes = max(1, (rows + in_features * copies_weight) * dtype.itemsize)
        gradient_bytes = rows * in_features * wide(dtype).itemsize
        classes = len(self.weight)
        if workspace_bytes is None:
            # Where it costs next to nothing, recomputing a few classes pays for the joined
            # features and their gradient: sharding then adds nothing to the logits' own memory.
            few = 2 * gradient_bytes // class_bytes
            width = classes - few if 256 * few < classes else classes
        elif workspace_bytes < class_bytes:
            raise ValueError(
                f"max_workspace_bytes={workspace_bytes} is too small: with {rows} rows on all "
                f"ranks together, a single class takes {class_bytes} bytes."
            )
        else:
            width = max(workspace_bytes - gradient_bytes, workspace_bytes // 2) // class_bytes
        if width >= classes:
            return max(classes, 1)
        return next((width // n * n for n in (_TILE, _ALIGNMENT) if width >= n), max(width, 1))

    def logits(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """The logits of `chunk`, and the weights that they are the product of."""
        dtype, weight = self.features.dtype, self.weight[chunk]
        weight = unit_rows(weight, dtype) if self.normalise else weight.to(dtype)
        # With `out`, autocast leaves the product alone, in forward as in backward.
        logits = self.features.new_empty((len(self.features), len(weight)))
        if self.bias is None:
            torch.mm(self.features, weight.T, out=logits)
        else:
            torch.addmm(self.bias[chunk].to(dtype), self.features, weight.T, out=logits)
        return logits, weight


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> None:
    """Writes or adds left @ right to `out`, which may be wider, with no pass to convert it."""
    if left.dtype == out.dtype:
        out.addmm_(left, right, beta=int(add))
    elif out.dtype == torch.float32 and left.numel() and _widens(left.device, left.dtype):
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
    else:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(add))


@functools.cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a product from `dtype` straight into float32."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
