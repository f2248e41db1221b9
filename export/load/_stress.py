"""Made-up inputs that reach what noise does not: flat, smooth and extreme ones, and padded masks.

Noise averages out in every filter and pool. A photograph's sky does not.
"""

from collections.abc import Iterator

import torch

from ._inputs import Tensors

_NORMALISED = 3.0  # about as far as a normalised picture reaches
_SHORT = 4  # an axis of up to this length holds samples or colours
# One value throughout; or how many are drawn along each other axis, and whether they blend.
_PATTERNS: tuple[float | tuple[int, bool], ...] = (
    0.0,
    1.0,
    (1, False),
    (4, False),
    (6, True),
    (2**31, False),
)


def extreme_inputs(example: Tensors, gain: float = 1.0, floats: bool = True) -> Iterator[Tensors]:
    """Of the example's shapes, out to `gain` times its range. Without `floats`, only masks vary."""
    spans = {name: span for name, x in example.items() if (span := _span(x, gain, floats))}
    generator = torch.Generator().manual_seed(0)
    for pattern in _PATTERNS if spans else ():
        found = dict(example)
        for name, (low, high) in spans.items():
            x = example[name]
            if isinstance(pattern, tuple):
                shares = _drawn(x.shape, *pattern, generator)
            else:
                shares = torch.full(x.shape, pattern)
            values = low + (high - low) * shares
            found[name] = (values if x.is_floating_point() else values.round()).to(x.dtype)
        yield found


def telling_inputs(example: Tensors, gains: tuple[float, ...]) -> Iterator[Tensors]:
    """With a little noise, since which of two equal values wins is any runtime's choice."""
    generator = torch.Generator().manual_seed(1)
    for inputs in (inputs for gain in gains for inputs in extreme_inputs(example, gain)):
        yield {
            name: x * (1 - torch.rand(x.shape, generator=generator) / 4)
            if x.is_floating_point()
            else x
            for name, x in inputs.items()
        }


def _span(x: torch.Tensor, gain: float, floats: bool) -> tuple[float, float] | None:
    if x.is_floating_point():
        finite = x.nan_to_num(0, 0, 0)
        low, high = min(float(finite.min()), -_NORMALISED), max(float(finite.max()), _NORMALISED)
        return (gain * low, gain * high) if floats else None
    if ((x == 0) | (x == 1)).all():
        return 0, 1
    return (0, 255) if floats and x.dtype == torch.uint8 else None


def _drawn(shape: torch.Size, count: int, blends: bool, generator: torch.Generator) -> torch.Tensor:
    """Values from 0 to 1."""
    coarse = [size if size <= _SHORT else min(size, count) for size in shape]
    x = torch.rand(coarse, generator=generator)
    x = x if blends else x.round()
    for axis, (size, drawn) in enumerate(zip(shape, coarse, strict=True)):
        places = torch.linspace(0, drawn - 1, size, dtype=torch.float64)
        places = places if blends else places.round()
        below, above = (x.index_select(axis, p.long()) for p in (places.floor(), places.ceil()))
        x = below.lerp(above, places.frac().float().view(-1, *[1] * (len(shape) - axis - 1)))
    return x
