"""The true boxes or masks of a data set's pictures: from COCO's JSON, YOLO's text, or a folder."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..core._errors import ExportError, explained, listing
from ..graph._pipeline import Suppression
from ._data_sets import described, is_coco, is_description, read_text
from ._fit import Size
from ._images import MAX_PIXELS, is_picture, is_pictures_folder

IGNORED = -1  # in a mask
_MASKS = re.compile(r".*(mask|label|annot|segmentationclass|ground.?truth).*|ann(_dir)?|gt.*|segs?")
_MASK_ENDINGS = re.compile(r"[_.-](mask|seg|segmentation|label|gt)$", re.I)


@dataclass
class Objects:
    boxes: np.ndarray  # corners
    labels: np.ndarray
    crowds: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))


Truth = Callable[[int, Size], Any]  # by a picture's number and size: its Objects, or its mask


def true_boxes(
    source: Path, files: Sequence[str], nms: Suppression, names: Mapping[int, str]
) -> Truth | None:
    """Labels are numbered as the model's, which has those `names` if it has any."""
    if is_coco(source):
        return _from_coco(source, files, nms, names)
    texts = [_beside(Path(file), "labels").with_suffix(".txt") for file in files]
    content = described(source) if is_description(source) else {}
    if not any(text.is_file() for text in texts):
        if content:
            raise ExportError(
                f"No picture of {source} has labels: {texts[0]} is missing, and so are the others. "
                "To use the model's own answers, give the folder of pictures."
            )
        return None
    rows = [_yolo_rows(text, "kpt_shape" in content) for text in texts]
    used = {int(number) for found in rows for number in found[:, 0]}
    given = content.get("names") or [""] * int(content.get("nc") or 0)
    with explained(f"The names in {source} are neither a list nor numbered"):
        own = {int(n): str(name) for n, name in _numbered(given).items()}
    if own and (unknown := used - own.keys()):
        raise ExportError(f"The labels have the class {min(unknown)}, which {source} lacks.")
    trained = nms.classes - (nms.first_label or nms.candidates == "level")
    own = own or dict.fromkeys(range(max(*used, trained - 1, 0) + 1), "")
    numbers = _as_the_models(source, own, used, nms, names)

    def truth(index: int, size: Size) -> Objects:
        labels = np.array([numbers[int(number)] for number in rows[index][:, 0]], np.int64)
        return Objects(rows[index][:, 1:] * (2 * size[::-1]), labels)

    return truth


def _numbered(names: Any) -> dict[Any, Any]:
    return dict(enumerate(names) if isinstance(names, list) else names.items())


def _beside(picture: Path, folder: str) -> Path:
    """With `folder` in the place of the last that is named for pictures, if there is one."""
    parts = list(picture.absolute().parts)
    for index in reversed(range(len(parts) - 1)):
        if is_pictures_folder(parts[index]):
            return Path(*parts[:index], folder, *parts[index + 1 :])
    return picture


def _yolo_rows(path: Path, has_keypoints: bool) -> np.ndarray:
    """Class and corners, from 0 to 1. A picture without a file shows nothing."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines() if path.is_file() else (), 1):
        if not line.strip():
            continue
        place = f"Line {number} of {path}"
        form = "Write the class, the centre and the size, like 0 0.5 0.5 0.25 0.1."
        with explained(f"{place} is not numbers with spaces between", form):
            label, *values = map(float, line.split()[: 5 if has_keypoints else None])
        if len(values) < 4 or len(values) % 2 or label < 0 or not label.is_integer():
            raise ExportError(f"{place} is neither a box nor a polygon. {form}")
        if not all(-0.1 <= value <= 1.1 for value in values):
            raise ExportError(f"{place} is outside 0 to 1. Divide by the picture's size.")
        points = np.reshape(values, (-1, 2))
        if len(points) == 2:
            points = points[0] + points[1] * [[-0.5], [0.5]]
        rows.append((label, *points.min(0), *points.max(0)))
    return np.array(list(dict.fromkeys(rows)), float).reshape(-1, 5)


def _from_coco(
    source: Path, files: Sequence[str], nms: Suppression, names: Mapping[int, str]
) -> Truth | None:
    content, rows = described(source), defaultdict(list)
    if not content.get("annotations"):
        return None
    fix = "Each annotation needs image_id, category_id and bbox, and each category an id."
    with explained(f"{source} is not COCO's JSON", fix):
        own = {int(c["id"]): str(c.get("name", "")) for c in content["categories"]}
        for entry in content["annotations"]:
            x, y, width, height = map(float, entry["bbox"])
            box, is_crowd = (x, y, x + width, y + height), int(entry.get("iscrowd") or 0)
            rows[str(entry["image_id"])].append((int(entry["category_id"]), *box, is_crowd))
        sizes = [(int(e.get("height") or 0), int(e.get("width") or 0)) for e in content["images"]]
    pictures = [str(entry["id"]) for entry in content["images"]]
    every = np.array([row for found in rows.values() for row in found])
    used = set(every[:, 0].astype(int).tolist())
    if len(set(pictures)) < len(pictures):
        raise ExportError(f"Two images in {source} have the same id, so their boxes are mixed up.")
    if rows.keys().isdisjoint(pictures):
        raise ExportError(f"No annotation in {source} has the id of one of its images.")
    if unknown := used - own.keys():
        raise ExportError(f"{source} uses the category {min(unknown)}, and does not list it.")
    if not np.isfinite(every).all() or every[:, 1:5].max() <= 1.01:
        raise ExportError(f"The boxes in {source} are not in pixels, as COCO's must be.")
    numbers = _as_the_models(source, own, used, nms, names)

    def truth(index: int, size: Size) -> Objects:
        if all(sizes[index]) and sizes[index] != size:
            raise ExportError(
                f"{files[index]} is {size[1]} x {size[0]} once upright, and {source} says "
                f"{sizes[index][1]} x {sizes[index][0]}. It was resized or turned after labelling."
            )
        found = np.array(rows[pictures[index]], float).reshape(-1, 6)
        labels = np.array([numbers[int(number)] for number in found[:, 0]], np.int64)
        return Objects(found[:, 1:5], labels, found[:, 5] > 0)

    return truth


def _as_the_models(
    source: Path, own: dict[int, str], used: set[int], nms: Suppression, names: Mapping[int, str]
) -> dict[int, int]:
    """The model's number for each class of the data: by name, else by place, else as it is."""
    known = {name.strip().casefold(): number for number, name in names.items()}
    if all(own[number].strip().casefold() in known for number in used):
        return {number: known[own[number].strip().casefold()] for number in used}
    if len(own) == nms.classes - nms.first_label:
        return {number: place for place, number in enumerate(sorted(own), nms.first_label)}
    if min(used) > 0 and max(own) < nms.classes and sorted(own) != list(range(len(own))):
        return {number: number for number in own}
    if len(own) == nms.classes and min(used) > 0 == min(own):  # the data lists the background
        return {number: place for place, number in enumerate(sorted(own))}
    if len(own) == nms.classes - 1 and nms.candidates == "level":  # torchvision never trains 0
        return {number: place for place, number in enumerate(sorted(own), 1)}
    raise ExportError(
        f"{source} has {len(own):,} classes and the model {nms.classes - nms.first_label:,}, and "
        "their names differ, so it is unclear which is which. List the model's classes in it, or "
        "give the pictures without labels."
    )


def true_masks(files: Sequence[str], classes: int) -> Truth | None:
    """From a folder such as masks/ beside images/."""
    paths = _mask_files([Path(file).absolute() for file in files])
    if paths is None:
        return None
    # With two classes, 255 is the foreground, unless 1 is: then it marks what to ignore.
    is_white = classes <= 2 and not any(
        (_values(path) == 1).any() for path in paths if not _is_lossy(path)
    )

    def truth(index: int, size: Size) -> np.ndarray:
        values = _values(path := paths[index])
        if values.shape != size:
            raise ExportError(
                f"{path} is {values.shape[1]} x {values.shape[0]}, and its picture "
                f"{size[1]} x {size[0]}. Save them at one size."
            )
        if is_white:
            return (values > (127 if _is_lossy(path) or values.max() == 255 else 0)).astype(int)
        if _is_lossy(path):
            raise ExportError(f"{path} is a JPEG, which blurs class numbers. Save masks as PNG.")
        values = np.where((values == 255) & (classes <= 255), IGNORED, values)
        if values.max() >= max(classes, 2):
            raise ExportError(
                f"{path} has the value {values.max()}, and the model's classes end at "
                f"{max(classes, 2) - 1}. Save class numbers, with 255 for pixels to ignore."
            )
        return values

    return truth


def _mask_files(pictures: list[Path]) -> list[Path] | None:
    home = next((p.parent for p in pictures[0].parents[:3] if is_pictures_folder(p.name)), None)
    found: dict[str, list[Path | None]] = {}
    for folder in sorted(home.iterdir()) if home else ():
        if folder.is_dir() and _MASKS.fullmatch(folder.name.lower()):
            masks = {
                file.with_name(stem): file
                for file in sorted(folder.rglob("*"))
                if is_picture(file.name)
                for stem in (file.stem, _MASK_ENDINGS.sub("", file.stem) or file.stem)
            }
            wanted = (_beside(picture, folder.name) for picture in pictures)
            if masks:
                found[str(folder)] = [masks.get(path.with_name(path.stem)) for path in wanted]
    if not found:
        return None
    whole = {name: list(filter(None, paths)) for name, paths in found.items() if all(paths)}
    if len(whole) > 1:
        raise ExportError(f"Both {' and '.join(whole)} may hold the masks. Move all but one away.")
    if not whole:
        name, paths = next(iter(found.items()))
        lacking = [picture.name for picture, path in zip(pictures, paths, strict=True) if not path]
        raise ExportError(f"{name} has no mask for {listing(lacking)}. Name each as its picture.")
    return next(iter(whole.values()))


def _is_lossy(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".jfif")


def _values(path: Path) -> np.ndarray:
    with explained(f"The mask {path} is empty, cut short or damaged"), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ExportError(f"{path} has more than {MAX_PIXELS:,} pixels.")
        upright = ImageOps.exif_transpose(file)
        values = np.atleast_3d(np.array(upright.convert("L") if _is_lossy(path) else upright))
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if (colours != colours[..., :1]).any():
        raise ExportError(f"{path} is in colours. Save class numbers, in grey or with a palette.")
    return colours[..., 0].astype(np.int64)
