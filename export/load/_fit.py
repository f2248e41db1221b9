"""A `Fit` in Python: where a picture lies in a network's input, and that input."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..graph._pipeline import GREY, Fit

Size = tuple[int, int]  # height and width


def placement(fit: Fit, picture: Size) -> tuple[Size, Size]:
    """The picture's size once resized, and the input's first row and column in that."""
    resized = _resized(fit, *picture)
    spare = [n - size for n, size in zip(resized, fit.size or resized, strict=True)]
    if fit.mode == "letterbox":
        top, left = (-(-n // 2) for n in spare)
    else:
        top, left = (n // 2 if fit.library == "transformers" else round(n / 2) for n in spare)
    return (resized[0], resized[1]), (top, left)


def _resized(fit: Fit, *sides: int) -> list[int]:
    short, long = sorted(sides)
    if fit.mode == "stretch" or len(fit.resize) == 2:
        return fit.resize or fit.size or []
    if fit.size:
        scales = [size / n for size, n in zip(fit.size, sides, strict=True)]
        if fit.mode == "letterbox":
            return [max(round(n * min(scales)), 1) for n in sides]
        return [int(n * max(*scales, sum(fit.resize) / short) + 1e-6) for n in sides]
    side, longest = fit.resize[0], fit.longest or math.inf
    if fit.library == "torch":
        return [max(int(n * min(side / short, longest / long)), 1) for n in sides]
    if long * side <= short * longest:
        return [n * side // short for n in sides]
    exact = longest * short / long
    new_long = long if round(exact) == short else int(exact * long / short)
    return [max(round(exact), 1) if n == short else new_long for n in sides]


def prepared(fit: Fit, picture: Image.Image) -> torch.Tensor:
    picture = picture.convert("L") if len(fit.mean) == 1 else picture
    resized, (top, left) = placement(fit, (picture.height, picture.width))
    if fit.library in ("pillow", "transformers"):
        x = as_floats(picture.resize(resized[::-1], Image.Resampling[fit.interpolation.upper()]))
    else:
        x = F.interpolate(as_floats(picture)[None], resized, mode="bilinear")[0]
        x = x.round() if fit.library == "opencv" else x
    height, width = fit.size or resized
    edges = -left, left + width - resized[1], -top, top + height - resized[0]
    return normalised(fit, F.pad(x, edges, value=GREY))  # a negative edge is cut off


def as_floats(picture: Image.Image | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1).float()


def normalised(fit: Fit, pixels: torch.Tensor) -> torch.Tensor:
    mean, std = (pixels.new_tensor(numbers).view(-1, 1, 1) for numbers in (fit.mean, fit.std))
    return (pixels / 255 - mean) / std


def in_picture(boxes: torch.Tensor, fit: Fit, picture: Size) -> torch.Tensor:
    """Corners, from the input's pixels to the picture's."""
    resized, start = placement(fit, picture)
    old, new, start_xy = (boxes.new_tensor(2 * x[::-1]) for x in (resized, picture, start))
    return (boxes + start_xy) * new / old


def over_picture(scores: torch.Tensor, fit: Fit, picture: Size) -> torch.Tensor:
    """Maps of (batch, classes, height, width), from covering the input to covering the picture."""
    if fit.mode == "letterbox":
        (height, width), (top, left) = placement(fit, picture)
        scores = F.interpolate(scores, fit.size, mode="bilinear")
        scores = scores[..., -top : height - top, -left : width - left]
    return F.interpolate(scores, picture, mode="bilinear")
