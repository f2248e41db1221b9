"""The algebra: an inference batch norm is the map x -> scale * x + shift, here in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

Dims = Sequence[int | ir.SymbolicDim]


class Inexact(Exception):
    """The fold would change what the graph computes. The message is the reason in the report."""


@dataclass(frozen=True)
class Affine:
    """Both arrays have one shape, which has the tensor's rank and broadcasts to it."""

    scale: np.ndarray
    shift: np.ndarray

    @staticmethod
    def of(scale: np.ndarray | float, shift: np.ndarray | float, rank: int = 0) -> "Affine":
        return Affine(*np.broadcast_arrays(scale, shift, np.empty([1] * rank))[:2])

    @property
    def axes(self) -> list[int]:
        """The axes along which the map varies."""
        return [axis for axis, size in enumerate(self.scale.shape) if size != 1]

    def after(self, first: "Affine") -> "Affine":
        return Affine.of(self.scale * first.scale, self.scale * first.shift + self.shift)

    def without_shift(self) -> "Affine":
        return Affine.of(self.scale, 0.0)

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Affine":
        return Affine(move(self.scale), move(self.shift))

    def along(self, axis: int, size: int, layer: str) -> tuple[np.ndarray, np.ndarray]:
        """Scale and shift as vectors over the channels of `layer`, which lie on `axis`."""
        if self.axes and (self.axes != [axis % self.scale.ndim] or self.scale.size != size):
            raise Inexact(f"its channels lie on another axis than those of {layer}")
        return np.resize(self.scale, size), np.resize(self.shift, size)

    def reshaped(self, source: Dims, target: Dims) -> "Affine":
        """The same map for a tensor reshaped from `source` to `target`.

        A reshape regroups blocks of adjacent axes. The block that holds the channels must have
        a fixed size; the others may be dynamic.
        """
        if not self.axes:
            return self.rearranged(lambda array: array.reshape([1] * len(target)))
        cuts = [
            (i, j)
            for i in range(len(source) + 1)
            for j in range(len(target) + 1)
            if _same_size(source[:i], target[:j]) or _same_size(source[i:], target[j:])
        ]
        start, target_start = max(cut for cut in [(0, 0), *cuts] if cut[0] <= self.axes[0])
        ends = [*cuts, (len(source), len(target))]
        stop, target_stop = min(cut for cut in ends if cut[0] > self.axes[-1])
        block = _fixed_sizes(source[start:stop])
        regrouped = _fixed_sizes(target[target_start:target_stop])
        shape = [1] * target_start + regrouped + [1] * (len(target) - target_stop)
        if math.prod(block) != math.prod(regrouped):
            raise Inexact("the shapes around a reshape contradict each other")

        def move(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array.reshape(array.shape[start:stop]), block).reshape(shape)

        return self.rearranged(move)._compact()

    def _compact(self) -> "Affine":
        """Shrinks to size one each axis along which nothing changes."""
        both = np.stack([self.scale, self.shift])
        for axis in self.axes:
            first = both.take([0], axis + 1)
            if (both == first).all():
                both = first
        return Affine(*both)


def _fixed_sizes(dims: Dims) -> list[int]:
    sizes = [size for size in dims if isinstance(size, int)]
    if len(sizes) < len(dims):
        raise Inexact("a reshape mixes its channels with an axis of dynamic size")
    return sizes


def _same_size(left: Dims, right: Dims) -> bool:
    def product(dims: Dims) -> tuple[int, list[str | None]]:
        names = [size.value for size in dims if not isinstance(size, int)]
        return math.prod(size for size in dims if isinstance(size, int)), sorted(names, key=str)

    return product(left) == product(right) and None not in product(left)[1]
