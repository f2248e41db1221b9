"""Pictures for a file that takes them, where the user has given none."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from ..core._files import lasting_folder
from ._images import ImageFolder

DESCRIPTION = "made-up pictures"
_SIZES = (240, 320), (240, 320), (375, 250), (97, 131)


def made_up_pictures() -> ImageFolder:
    return ImageFolder(_folder().name)


@cache
def _folder() -> Any:
    """Patches of colour with sharp edges, over a smooth ground, with a little noise."""
    folder, random = lasting_folder(), np.random.default_rng(0)

    def layer(cells: int, size: tuple[int, int], resampling: Image.Resampling) -> np.ndarray:
        coarse = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        return np.array(coarse.resize(size[::-1], resampling), float)

    for index, size in enumerate(_SIZES):
        ground = layer(3, size, Image.Resampling.BICUBIC)
        patches = layer(7, size, Image.Resampling.NEAREST)
        pixels = np.where(patches[..., :1] > 170, patches, ground) + random.normal(0, 8, (*size, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder.name}/{index}.png")
    return folder
