"""The mask of one `masked` block, and how it lies on the inputs of the layers.

A convolution or a pool leaves position j real if the same sample, without its padding, would have
an output j. That is so if position `j * stride + offset` of its input is real, and two such maps
make a third. So the mask of every length in the model is known by two numbers for each axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import _torch_private as private

Grid = tuple[tuple[int, int], ...]  # (stride, offset) for each padded axis
_GAPS = (
    "the mask has real positions after padding, so it does not tell which are real after "
    "subsampling. Pad at the end, and make the mask True at the real positions"
)


class Fit(NamedTuple):
    grid: Grid
    axes: tuple[int, ...]  # of the input, after its channels, on which the padded axes lie


class Mask:
    """Dynamo traces all but the constructor."""

    def __init__(self, mask: Tensor, device: torch.device) -> None:
        self.rank = mask.dim() - 1
        self.axes = tuple(axis for axis, size in enumerate(mask.shape[1:]) if size != 1)
        sizes = [mask.shape[1 + axis] for axis in self.axes]
        real = mask.reshape(len(mask), *sizes).contiguous() != 0  # a copy, for the recomputation
        rises = [real.char().diff(dim=1 + i).gt(0).any() for i in range(len(sizes))]
        lacks_gaps = ~torch.stack(rises).any() if rises else True
        self.lacks_gaps = bool(lacks_gaps) if mask.is_cpu else lacks_gaps  # a GPU is not waited for
        self.real = real.to(device, non_blocking=device.type == "cuda")
        self.grids: list[Grid] = [((1, 0),) * len(sizes)]  # and those that layers have made

    def fit(self, x: Tensor, name: str) -> Fit | None:
        """None if it has no axis of x's sizes."""
        if x.dim() < 2 or x.shape[0] != self.real.shape[0]:
            return None
        fits = [
            Fit(grid, axes)
            for axes in self._choices_of_axes(x.dim() - 2)
            for grid in self.grids
            if all(x.shape[2 + axis] == n for axis, n in zip(axes, self._sizes(grid), strict=True))
        ]
        for other in fits[1:]:
            if self._picks(other) != self._picks(fits[0]):
                raise ValueError(self._ambiguity(x, name, other.axes != fits[0].axes))
        return fits[0] if fits else None

    def on(self, x: Tensor, fit: Fit) -> Tensor:
        """In the shape of x without its channels, but for size 1 where it is the same all along."""
        real = self.real.to(x.device)
        for dim, (stride, offset) in enumerate(fit.grid, 1):
            if (stride, offset) != (1, 0):
                self._refuse_gaps()
                if offset < 0:  # what lies before a sample's start is real if its start is
                    sizes = [-offset if each == dim else -1 for each in range(real.dim())]
                    real = torch.cat([real.narrow(dim, 0, 1).expand(sizes), real], dim)
                real = real[(slice(None),) * dim + (slice(max(offset, 0), None, stride),)]
        sizes = [x.shape[2 + axis] if axis in fit.axes else 1 for axis in range(x.dim() - 2)]
        return real.reshape(x.shape[0], *sizes)

    def of_samples(self, x: Tensor) -> Tensor | None:
        """For an input with one position a sample: those count that have any real one."""
        if x.shape[0] != self.real.shape[0] or any(size != 1 for size in x.shape[2:]):
            return None
        return self.real.flatten(1).any(1).to(x.device).view(x.shape[0], *x.shape[2:])

    def follow(self, fit: Fit, steps: list[tuple[int, int]]) -> None:
        """Notes the output of a layer that has this (stride, offset) on each axis of its input."""
        grid = tuple(
            (stride * steps[axis][0], offset + stride * steps[axis][1])
            for (stride, offset), axis in zip(fit.grid, fit.axes, strict=True)
        )
        if grid not in self.grids:
            self.grids.append(grid)

    def misfit(self, x: Tensor, name: str) -> str:
        shapes = [(self.real.shape[0], *self._sizes(grid)) for grid in self.grids]
        followed = f", and convolutions and pools made {shapes[1:]} of it" if shapes[1:] else ""
        return (
            f"the mask does not fit the input of {name!r}, of shape {tuple(x.shape)}. It has shape "
            f"{shapes[0]}{followed}. trainops does not guess how other code changes a length or "
            f"the batch. {_own_mask(name)}"
        )

    def _choices_of_axes(self, rank: int) -> list[tuple[int, ...]]:
        if rank == self.rank or not self.axes:
            return [self.axes]
        if len(self.axes) == 1:
            return [(axis,) for axis in range(rank)]
        return [tuple(range(rank))] if len(self.axes) == rank else []

    def _sizes(self, grid: Grid) -> list[int]:
        return [
            (size - offset + stride - 1) // stride
            for size, (stride, offset) in zip(self.real.shape[1:], grid, strict=True)
        ]

    def _picks(self, fit: Fit) -> list[tuple[int, ...]]:
        """Equal for fits that give the same mask. Of a single position only the offset counts."""
        return [
            (max(offset, 0),) if size == 1 else (axis, stride, offset)
            for axis, (stride, offset), size in zip(
                fit.axes, fit.grid, self._sizes(fit.grid), strict=True
            )
        ]

    def _ambiguity(self, x: Tensor, name: str, is_of_axes: bool) -> str:
        start = f"the mask fits the input of {name!r}, of shape {tuple(x.shape)}, in two ways: "
        if is_of_axes:
            return start + (
                "along two of its axes. Give the mask a dimension for each axis after the "
                "channels, of size 1 where there is no padding, as in mask[:, None, :]."
            )
        return start + f"two layers made that length, with other real positions. {_own_mask(name)}"

    def _refuse_gaps(self) -> None:
        if isinstance(self.lacks_gaps, Tensor):
            private.assert_async(self.lacks_gaps, f"trainops: {_GAPS}.")
        elif not self.lacks_gaps:
            raise ValueError(f"{_GAPS}.")


def _own_mask(name: str) -> str:
    return (
        f"Inside the block, give the part that holds {name!r} its own mask with "
        "trainops.masked(part, its_mask), or none with trainops.masked(part, None)."
    )
