"""Finds the pictures in a folder, and opens each as a training pipeline would."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image, ImageOps

from ..core._errors import ExportError, explained, listing
from ..core._files import PathLike

MAX_PIXELS = 2**26
# Pillow knows these too, but has no decoder of its own for them.
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_ENDINGS = {
    ending: kind
    for ending, kind in Image.registered_extensions().items()
    if kind in Image.OPEN and kind not in _NO_PICTURES
}
_SPLITS = (r"val(id|idation)?|dev|eval", r"test(ing)?", r"train(ing|val)?")  # the best first
_PICTURES = re.compile(r"(jpeg)?(images?|imgs?)|photos|pictures|frames|leftimg8bit|rgb")
_ANNOTATIONS = re.compile(
    r".*(mask|label|annot|segmentation|trimap|imagesets|depth|disparit|ground.?truth).*"
    r"|ann(_dir)?|gt.*|segs?|targets?|normals|alphas?|mattes?"
)


@dataclass
class ImageFolder:
    """A folder of pictures, flat or with one subfolder for each class, and how to prepare them.

    With no more than `path`, they are prepared as the model declares. Other fields override that.
    `path` may also be a YOLO data.yaml, or COCO's JSON.

    Args:
        transform: Takes a Pillow image in RGB, and returns a tensor of (channels, height, width).
        mean, std: One number, or one for each channel, for pixels from 0 to 1.
        resize: The short side before the centre is cut out. By default, nothing is left over.
        interpolation: "bilinear", "bicubic" or "nearest".
        size: Height and width, for a file in which they are dynamic.
        fit: "crop", "stretch" or "letterbox".
    """

    path: PathLike
    transform: Callable[[Any], Any] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: int | None = None
    interpolation: str | None = None
    size: tuple[int, int] | None = None
    fit: str | None = None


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
    given, folder = folder, _part_to_read(folder)
    files, others, seen = [], [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        others += [f"{name}/" for name in folders if _is_hidden(name)]
        unseen = (n for n in folders if os.path.realpath(os.path.join(parent, n)) not in seen)
        folders[:] = sorted(name for name in unseen if not _is_hidden(name))
        for name in sorted(names):
            if is_picture(name) and not _is_hidden(name):
                files.append(os.path.join(parent, name))
            else:
                others.append(name)
    if not files:
        raise ExportError(f"{folder} holds no pictures. They must end in .jpg, .png or the like.")
    notes = [f"Left out of {folder}, as no pictures: {len(others)} ({listing(others)})."]
    found = Listing(files, [], [], notes if others else [])
    places = [Path(file).relative_to(folder).parts[:-1] for file in files]
    if folder != given:
        found.notes.append(f"{given} is laid out as a data set, of which {folder} was read.")
    if all(places) and (inner := _repeated_subfolders(places)):
        found.notes.append(
            f"No accuracy is given: each folder in {folder} holds {listing(inner)}, so it is "
            "unclear which are the classes. Give the folder that has one for each class."
        )
    elif all(places):
        found.classes = sorted(p.name for p in folder.iterdir() if p.is_dir())
        found.classes = [name for name in found.classes if not _is_hidden(name)]
        numbers = {name: number for number, name in enumerate(found.classes)}
        found.labels = [numbers[place[0]] for place in places]
    elif any(places):
        found.notes.append(f"No accuracy is given: {folder} has pictures outside its subfolders.")
    return found


def is_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _ENDINGS


def is_pictures_folder(name: str) -> bool:
    return bool(_PICTURES.fullmatch(name.lower().removesuffix("_dir")))


def _part_to_read(folder: Path) -> Path:
    """Splits are no classes, and masks no pictures. A split that training left out comes first."""
    try:
        inside = sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError as error:
        _refuse(error)
    folders = [p for p in inside if p.is_dir() and not _ANNOTATIONS.fullmatch(p.name.lower())]
    if not folders or any(is_picture(path.name) for path in inside):
        return folder
    if len(folders) == 1 and is_pictures_folder(folders[0].name):
        return _part_to_read(folders[0])
    splits = [
        path
        for names in _SPLITS
        for path in folders
        if re.fullmatch(rf"(\w+_)?({names})([\W_\d].*|set)?", path.name.lower())
    ]
    return _part_to_read(splits[0]) if set(splits) == set(folders) else folder


def _repeated_subfolders(places: list[tuple[str, ...]]) -> list[str]:
    """Those that each of several folders holds, as classes are in folds or sites."""
    inside: dict[str, set[tuple[str, ...]]] = {}
    for place in places:
        inside.setdefault(place[0], set()).add(place[1:2])
    first, *others = inside.values()
    is_repeated = len(first) > 1 and bool(others) and all(other == first for other in others)
    return sorted(name for place in first for name in place) if is_repeated else []


def open_picture(path: str, side: int) -> Image.Image:
    """Upright, in 8-bit RGB. `side` is about what its short side will be resized to."""
    fix = "Replace or remove it."
    with explained(f"The picture {path} is empty, cut short or damaged", fix):
        try:
            kinds = sorted(set(_ENDINGS.values()), key=Image.ID.index)
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=kinds) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if max(file.size) / min(file.size) * side**2 > MAX_PIXELS:
                    raise ExportError(
                        f"{path} is {file.width} x {file.height}, and would have more than "
                        f"{MAX_PIXELS:,} pixels when its short side is resized. {fix}"
                    )
                picture = ImageOps.exif_transpose(file)
                # Pillow's own conversion clips at 255.
                if picture.mode.startswith("I;16") or (file.format, file.mode) == ("PPM", "I"):
                    picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
                elif picture.mode in ("I", "F"):
                    raise ExportError(f"{path} has 32-bit pixels of no known range. Save 8 or 16.")
                return picture.convert("RGB")
        except Image.DecompressionBombError:
            raise ExportError(f"{path} has more than {MAX_PIXELS:,} pixels. {fix}") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _refuse(error: OSError) -> NoReturn:
    raise ExportError(f"Cannot read the folder {error.filename}: {error.strerror}.")
