"""Finds the pictures in a folder, and opens each as a training pipeline would."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..core._errors import ExportError, explained, listing
from ..core._files import PathLike

MAX_PIXELS = 2**26
_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")


@dataclass
class ImageFolder:
    """A folder of pictures, flat or with one subfolder for each class, and how to prepare them.

    With no more than `path`, they are prepared as the model declares. Other fields override that.

    Args:
        transform: Takes a Pillow image in RGB, and returns a tensor of (channels, height, width).
        mean, std: One number, or one for each channel, for pixels from 0 to 1.
        resize: The short side before the centre is cut out. By default, nothing is left over.
        interpolation: "bilinear", "bicubic" or "nearest".
    """

    path: PathLike
    transform: Callable[[Any], Any] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: int | None = None
    interpolation: str | None = None


@dataclass
class Listing:
    files: list[str]
    labels: list[int]
    classes: list[str]  # empty where the folders give no labels
    notes: list[str]


def list_pictures(folder: Path) -> Listing:
    """In the order of torchvision's ImageFolder. Hidden files and folders are left out."""
    if not folder.is_dir():
        raise ExportError(f"{folder} is not a folder of pictures.")
    files, others, seen = [], [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        others += [f"{name}/" for name in folders if _is_hidden(name)]
        unseen = (n for n in folders if os.path.realpath(os.path.join(parent, n)) not in seen)
        folders[:] = sorted(name for name in unseen if not _is_hidden(name))
        for name in sorted(names):
            if name.lower().endswith(_ENDINGS) and not _is_hidden(name):
                files.append(os.path.join(parent, name))
            else:
                others.append(name)
    if not files:
        raise ExportError(f"{folder} holds no pictures. They must end in {', '.join(_ENDINGS)}.")
    notes = [f"Left out of {folder}, as no pictures: {len(others)} ({listing(others)})."]
    found = Listing(files, [], [], notes if others else [])
    places = [Path(file).relative_to(folder).parts[:-1] for file in files]
    if all(places):
        found.classes = sorted(p.name for p in folder.iterdir() if p.is_dir())
        found.classes = [name for name in found.classes if not _is_hidden(name)]
        numbers = {name: number for number, name in enumerate(found.classes)}
        found.labels = [numbers[place[0]] for place in places]
    elif any(places):
        found.notes.append(f"No accuracy is given: {folder} has pictures outside its subfolders.")
    return found


def open_picture(path: str) -> Image.Image:
    """Upright, in 8-bit RGB."""
    fix = "Replace or remove it."
    with explained(f"The picture {path} is empty, cut short or damaged", fix):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                picture = ImageOps.exif_transpose(file)
                if picture.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
                    picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
                elif picture.mode in ("I", "F"):
                    raise ExportError(f"{path} has 32-bit pixels of no known range. Save 8 or 16.")
                return picture.convert("RGB")
        except Image.DecompressionBombError:
            raise ExportError(f"{path} has more than {MAX_PIXELS:,} pixels. {fix}") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _refuse(error: OSError) -> None:
    raise ExportError(f"Cannot read the folder {error.filename}: {error.strerror}.")
