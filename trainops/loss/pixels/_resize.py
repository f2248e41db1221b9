"""Linear resizing along one axis, and its gradient by gathering. csrc/pixels/resize.cuh mirrors it.

Positions are whole numbers over a common unit, so they are exact at any size.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """Pixel i is at (step * i + offset) / unit, and logit k at k + 1."""

    coarse: int
    fine: int
    step: int
    offset: int
    unit: int

    @classmethod
    def of(cls, coarse: int, fine: int, align_corners: bool) -> "Axis":
        if align_corners and coarse > 1:
            return cls(coarse, fine, coarse - 1, max(fine - 1, 1), max(fine - 1, 1))
        return cls(coarse, fine, 2 * coarse, coarse + fine, 2 * fine)

    def under(self, pixels: range) -> range:
        """The logits that `pixels` read, or all for all."""
        if self.coarse == self.fine:
            return pixels
        if len(pixels) == self.fine:
            return range(self.coarse)
        first, last = ((self.step * i + self.offset) // self.unit for i in (pixels[0], pixels[-1]))
        return range(max(first - 1, 0), min(last + 1, self.coarse))

    def resize(self, values: Tensor, dim: int, pixels: range) -> Tensor:
        """From the logits under `pixels` to them."""
        if self.coarse == self.fine:
            return values
        first = self.under(pixels).start
        positions = self._positions(torch.arange(pixels.start, pixels.stop, device=values.device))
        left = positions // self.unit - 1 - first
        right = (left + 1).clamp(max=values.shape[dim] - 1)
        fractions = _along((positions % self.unit).to(values.dtype) / self.unit, dim, values)
        ends = values.index_select(dim, left), values.index_select(dim, right)
        return ends[0].lerp_(ends[1], fractions)

    def gather(self, gradient: Tensor, dim: int, pixels: range) -> Tensor:
        """From the gradient of `pixels` to that of the logits under them."""
        if self.coarse == self.fine:
            return gradient
        logits, device = self.under(pixels), gradient.device
        centres = (
            self.unit * torch.arange(logits.start + 1, logits.stop + 1, device=device)[:, None]
        )
        # A logit reaches the pixels that are less than a unit away.
        reach = min(2 * self.unit // self.step + 1, len(pixels))
        first = ((centres - self.unit - self.offset) // self.step + 1).clamp(min=pixels.start)
        reached = first.clamp(max=pixels.stop - reach) + torch.arange(reach, device=device)
        shares = (self.unit - (self._positions(reached) - centres).abs()).clamp(min=0)
        terms = gradient.index_select(dim, reached.flatten() - pixels.start)
        terms *= _along(shares.flatten().to(terms.dtype) / self.unit, dim, terms)
        return terms.unflatten(dim, reached.shape).sum(dim + 1)

    def _positions(self, pixels: Tensor) -> Tensor:
        """Those beyond the outermost logits take their place."""
        return (self.step * pixels + self.offset).clamp(self.unit, self.coarse * self.unit)


def _along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - dim - 1))
