"""A picture twice, with the model's boxes or mask on the left and the file's on the right."""

import base64
import colorsys
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from ..graph._pipeline import MASK
from ..runtimes._backend import Arrays
from ._boxes import objects_in

_SIDE, _GAP, _MOST_BOXES = 440, 8, 30


def drawn(picture: Image.Image, answers: list[Arrays], names: Mapping[int, str]) -> str:
    """As a JPEG in base64."""
    scale = _SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    sheet = Image.new("RGB", (2 * size[0] + _GAP, size[1]), "white")
    for index, answer in enumerate(answers):
        half = picture.resize(size, Image.Resampling.BILINEAR)
        if MASK in answer:
            half = _with_mask(half, answer[MASK])
        else:
            _add_boxes(half, answer, scale, names)
        sheet.paste(half, (index * (size[0] + _GAP), 0))
    sheet.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.8, 1))


def _with_mask(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    shrunk = Image.fromarray(mask.astype(np.int32)).resize(picture.size, Image.Resampling.NEAREST)
    classes, pixels = np.array(shrunk), np.array(picture)
    for label in np.unique(classes[classes > 0]).tolist():
        pixels[classes == label] = (pixels[classes == label] + np.array(_colour(label))) // 2
    return Image.fromarray(pixels)


def _add_boxes(
    picture: Image.Image, answer: Arrays, scale: float, names: Mapping[int, str]
) -> None:
    (objects, scores), pen = objects_in(answer), ImageDraw.Draw(picture)
    for index in reversed(range(min(len(scores), _MOST_BOXES))):
        box, label = (objects.boxes[index] * scale).tolist(), int(objects.labels[index])
        text = f"{names.get(label, label)} {scores[index]:.2f}"
        pen.rectangle(box, outline=_colour(label), width=2)
        pen.rectangle(pen.textbbox((box[0], box[1]), text), fill=_colour(label))
        pen.text((box[0], box[1]), text, fill="black")
