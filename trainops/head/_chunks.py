"""A shard's logits, one chunk of classes at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime._dtypes import wide
from ._unit_rows import unit_rows

# Matrix products are fastest on whole tiles. They take five times as long where the number of
# classes is no multiple of 8, so a wide chunk leaves its ragged end to one of its own.
_TILE = 256
ALIGNMENT = 8
_WIDE = 4 * _TILE


class Block(NamedTuple):
    logits: Tensor
    factors: Tensor  # the weights that they are the product of
    winners: Tensor | None  # the sub-centre that each logit came from
    filtered: Tensor | None = None  # the logits that were set to 0, and get no gradient


@dataclass(frozen=True)
class Projection:
    features: Tensor  # (rows, in_features), in the dtype of the products
    weight: Tensor  # (classes, sub_centres * in_features), in the parameter's dtype
    bias: Tensor | None
    normalise: bool
    sub_centres: int
    soft_cap: float | None
    ceiling: float | None = None  # a logit above it becomes 0, but in its row's `columns`
    columns: Sequence[Tensor] = ()

    def centres(self, rows: Tensor) -> Tensor:
        """Rows like the weight's, with each sub-centre in a row of its own."""
        return rows if self.sub_centres == 1 else rows.reshape(-1, self.features.shape[1])

    def chunks(self, workspace_bytes: int | None) -> list[slice]:
        """Runs of classes that fit the workspace. The first is the widest."""
        return aligned_runs(len(self.weight), self.chunk_width(workspace_bytes))

    def chunk_width(self, workspace_bytes: int | None, other_bytes: int = 0) -> int:
        (rows, in_features), dtype = self.features.shape, self.features.dtype
        copies_weight = self.normalise or self.weight.dtype != dtype
        class_bytes = self.sub_centres * (rows + in_features * copies_weight) * dtype.itemsize
        if self.sub_centres > 1:  # the best of them, and which it is
            class_bytes += rows * (dtype.itemsize + torch.int64.itemsize)
        if self.soft_cap is not None:  # backward needs the logits beside their gradient
            class_bytes += rows * dtype.itemsize
        if self.ceiling is not None:
            class_bytes += rows * torch.bool.itemsize
        class_bytes = max(1, class_bytes)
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
            free = max(workspace_bytes - gradient_bytes - other_bytes, workspace_bytes // 2)
            width = free // class_bytes
        if width >= classes:
            return max(classes, 1)
        return next((width // n * n for n in (_TILE, ALIGNMENT) if width >= n), max(width, 1))

    def factors(self, chunk: slice) -> Tensor:
        dtype, weight = self.features.dtype, self.centres(self.weight[chunk])
        return unit_rows(weight, dtype) if self.normalise else weight.to(dtype)

    def logits(self, chunk: slice, out: Tensor | None = None) -> Block:
        features, factors = self.features, self.factors(chunk)
        # With `out`, autocast leaves the product alone, in forward as in backward.
        logits = features.new_empty((len(features), len(factors))) if out is None else out
        if self.bias is None:
            torch.mm(features, factors.T, out=logits)
        else:
            torch.addmm(self.bias[chunk].to(features.dtype), features, factors.T, out=logits)
        if self.soft_cap is not None:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        winners = None
        if self.sub_centres > 1:
            shape = len(features), len(factors) // self.sub_centres, self.sub_centres
            logits, winners = logits.view(shape).max(2)
        return Block(logits, factors, winners, self._filter(logits, chunk))

    def _filter(self, logits: Tensor, chunk: slice) -> Tensor | None:
        if self.ceiling is None or not logits.shape[1]:
            return None
        filtered = logits > self.ceiling
        for each in self.columns:
            column = each[:, None] - chunk.start
            inside = column.clamp(0, logits.shape[1] - 1)
            filtered.scatter_(1, inside, filtered.gather(1, inside) & (inside != column))
        logits.masked_fill_(filtered, 0)
        return filtered


def aligned_runs(classes: int, width: int) -> list[slice]:
    starts = list(range(0, max(classes, 1), width))
    last = classes - starts[-1]
    if last % ALIGNMENT and last > _WIDE:
        starts.append(classes - last % _TILE)
    return [slice(*bounds) for bounds in pairwise([*starts, classes])]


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
