"""From a picture to a model's input: as the model declares it, or as the user says."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ..core._errors import ExportError, check_choice, explained
from ._images import ImageFolder

TRANSFORM_KEY = "trainops_transform"  # torchvision's models do not carry their own
Size = tuple[int, int]  # height and width


@dataclass
class Preprocessing:
    apply: Callable[[Image.Image], Any]
    description: str
    settings: ImageFolder | None = None  # the same as plain numbers, for flags to override


def preprocessing_for(
    folder: ImageFolder, model: nn.Module | None, channels: int | None, size: Size | None
) -> Preprocessing:
    """`channels` and `size` are what the input must have, where that is known."""
    flags = {n: getattr(folder, n) for n in ("mean", "std", "resize", "interpolation")}
    flags = {name: value for name, value in flags.items() if value is not None}
    if folder.transform is not None:
        if flags:
            raise ExportError(f"A transform leaves nothing for {', '.join(flags)} to do.")
        return Preprocessing(folder.transform, f"the given {_one_line(folder.transform)}")
    declared = None if model is None else declared_by(model, size)
    if declared and not flags:
        return declared
    if declared and declared.settings:
        folder = replace(declared.settings, **flags)
    if declared and size is None:
        size = tuple(declared.apply(Image.new("RGB", (256, 256))).shape[-2:])
    return _from_numbers(folder, channels, size)


def declared_by(model: nn.Module, size: Size | None = None) -> Preprocessing | None:
    if getattr(model, "pretrained_cfg", None):
        return _from_timm(model, size)
    if TRANSFORM_KEY in vars(model):
        return _from_torchvision(vars(model)[TRANSFORM_KEY], size)
    if getattr(model, "main_input_name", "") == "pixel_values" and model.name_or_path:
        return _from_hugging_face(str(model.name_or_path), size)
    return None


def _from_timm(model: nn.Module, size: Size | None) -> Preprocessing:
    import timm.data

    config = timm.data.resolve_model_data_config(model)
    channels = config["input_size"][0]
    config["input_size"] = (channels, *(size or config["input_size"][1:]))
    transform = timm.data.create_transform(**config)
    resize = int(min(config["input_size"][1:]) / config["crop_pct"])
    return Preprocessing(
        lambda picture: transform(picture.convert("L") if channels == 1 else picture),
        f"timm's {_one_line(transform)}",
        ImageFolder("", None, config["mean"], config["std"], resize, config["interpolation"]),
    )


def _from_torchvision(preset: Any, size: Size | None) -> Preprocessing:
    if not hasattr(preset, "crop_size"):  # detection and segmentation cut nothing off
        preset = copy.copy(preset)
        if size and hasattr(preset, "resize_size"):
            preset.resize_size = None
        return Preprocessing(
            lambda picture: preset(_squeezed(picture, size)),
            f"{_squeezed_text(size)}torchvision's {_one_line(preset)}",
        )
    if size:
        preset = copy.copy(preset)
        preset.resize_size = [round(max(size) * preset.resize_size[0] / preset.crop_size[0])]
        preset.crop_size = list(size)
    numbers = preset.mean, preset.std, preset.resize_size[0], preset.interpolation.value
    text = f"torchvision's {_one_line(preset)}"
    return Preprocessing(preset, text, ImageFolder("", None, *numbers))


def _from_hugging_face(name: str, size: Size | None) -> Preprocessing | None:
    import transformers

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except OSError:  # it declares none
        return None

    def own(picture: Image.Image, **options: bool) -> torch.Tensor:
        return processor(picture, return_tensors="pt", **options)["pixel_values"][0]

    mean, std = (getattr(processor, f"image_{name}", None) for name in ("mean", "std"))
    text = f"Hugging Face's {type(processor).__name__} (mean {mean}, std {std})"
    settings = ImageFolder("", None, mean, std)
    if size is None or own(Image.new("RGB", (320, 240))).shape[-2:] == size:
        return Preprocessing(own, text, settings)
    return Preprocessing(
        lambda picture: own(_squeezed(picture, size), do_resize=False, do_center_crop=False),
        _squeezed_text(size) + text,
        settings,
    )


def _from_numbers(folder: ImageFolder, channels: int | None, size: Size | None) -> Preprocessing:
    if folder.mean is None or folder.std is None:
        raise ExportError(
            "Nothing declares how the pictures are to be prepared. Give --mean and --std as in "
            "training: 0.485,0.456,0.406 and 0.229,0.224,0.225 are ImageNet's, and 0 and 1 leave "
            "pixels from 0 to 1. In Python, give an ImageFolder."
        )
    if size is None:
        raise ExportError("The pictures need a size. Give --input, like 1x3x224x224.")
    if channels not in (None, 1, 3):
        raise ExportError(f"Pictures have 1 or 3 channels, but the input has {channels}.")
    mean, std = (_per_channel(n, getattr(folder, n), channels or 3) for n in ("mean", "std"))
    if not (std > 0).all():
        raise ExportError(f"--std must be above 0, not {folder.std}.")
    interpolation, (height, width) = folder.interpolation or "bilinear", size
    check_choice("The interpolation", interpolation, ("bilinear", "bicubic", "nearest"))
    if folder.resize is not None and not min(size) <= folder.resize <= 8 * min(size):
        raise ExportError(f"--resize must be from {min(size)}, the input's side, to 8 times that.")

    def apply(picture: Image.Image) -> torch.Tensor:
        picture = picture.convert("L") if channels == 1 else picture
        short = min(picture.size)
        side = max(
            folder.resize or 0, height * short / picture.height, width * short / picture.width
        )
        wide, high = (int(length * side / short + 1e-6) for length in picture.size)
        picture = picture.resize((wide, high), Image.Resampling[interpolation.upper()])
        left, top = round((wide - width) / 2), round((high - height) / 2)
        pixels = np.atleast_3d(np.array(picture.crop((left, top, left + width, top + height))))
        return (torch.from_numpy(pixels).permute(2, 0, 1) / 255 - mean) / std

    resized = f"short side to {folder.resize}" if folder.resize else "resized to cover the input"
    text = f"{resized} ({interpolation}), centre {height}x{width}"
    return Preprocessing(apply, f"{text}, mean {folder.mean}, std {folder.std}")


def _per_channel(name: str, given: float | Sequence[float], channels: int) -> torch.Tensor:
    with explained(f"--{name} must be numbers"):
        values = torch.tensor(given, dtype=torch.float32).view(-1, 1, 1)
    if len(values) not in (1, channels) or not values.isfinite().all():
        raise ExportError(f"--{name} needs one number, or {channels} for the channels: {given}.")
    return values


def _squeezed(picture: Image.Image, size: Size | None) -> Image.Image:
    return picture.resize(size[::-1], Image.Resampling.BILINEAR) if size else picture


def _squeezed_text(size: Size | None) -> str:
    return f"resized to {size[0]}x{size[1]}, then " if size else ""


def _one_line(transform: Any) -> str:
    return getattr(transform, "__name__", None) or " ".join(repr(transform).split())
