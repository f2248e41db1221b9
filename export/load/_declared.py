"""The transforms that models of timm, torchvision, Hugging Face and Ultralytics declare."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ..graph._pipeline import Fit
from ._fit import Size, as_floats

TRANSFORM_KEY = "trainops_transform"  # torchvision's models do not carry their own


@dataclass
class Preprocessing:
    apply: Callable[[Image.Image], Any]
    description: str
    fit: Fit | None = None  # the same as plain numbers, for flags to override and graphs to do
    is_declared: bool = True

    def __call__(self, picture: Image.Image) -> Any:
        return self.apply(picture)


def declared_by(model: nn.Module, size: Size | None = None) -> Preprocessing | None:
    if getattr(model, "pretrained_cfg", None):
        return _from_timm(model, size)
    if TRANSFORM_KEY in vars(model):
        return _from_torchvision(vars(model)[TRANSFORM_KEY], size)
    if getattr(model, "main_input_name", "") == "pixel_values" and model.name_or_path:
        return _from_hugging_face(str(model.name_or_path), size)
    if is_of(model, "ultralytics", "DetectionModel"):
        return _from_ultralytics(model, size)
    return None


def is_of(model: object, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(
        (kind.__module__.partition(".")[0], kind.__name__) == (package, name)
        for kind in type(model).__mro__
    )


def one_line(transform: Any) -> str:
    return getattr(transform, "__name__", None) or " ".join(repr(transform).split())


def _from_timm(model: nn.Module, size: Size | None) -> Preprocessing:
    import timm.data

    config = timm.data.resolve_model_data_config(model)
    channels, sides = config["input_size"][0], list(size or config["input_size"][1:])
    config["input_size"] = (channels, *sides)
    transform = timm.data.create_transform(**config)
    resize = [int(side / config["crop_pct"]) for side in sides]
    resize = resize if config["crop_mode"] == "squash" else [min(resize)]
    numbers = _floats(config["mean"], channels), _floats(config["std"], channels)
    return Preprocessing(
        lambda picture: transform(picture.convert("L") if channels == 1 else picture),
        f"timm's {one_line(transform)}",
        Fit("crop", sides, *numbers, resize, interpolation=config["interpolation"]),
    )


def _from_torchvision(preset: Any, size: Size | None) -> Preprocessing:
    preset = copy.copy(preset)
    numbers = _floats(getattr(preset, "mean", 0)), _floats(getattr(preset, "std", 1))
    if not hasattr(preset, "crop_size"):  # detection and segmentation cut nothing off
        fit = Fit("stretch", list(size), *numbers) if size else None
        if resize := getattr(preset, "resize_size", None):
            fit = fit or Fit("scale", None, *numbers, resize)
            preset.resize_size = None if size else resize
        return Preprocessing(
            lambda picture: preset(_squeezed(picture, size)),
            f"{_squeezed_text(size)}torchvision's {one_line(preset)}",
            fit,
        )
    if size:
        preset.resize_size = [round(max(size) * preset.resize_size[0] / preset.crop_size[0])]
        preset.crop_size = list(size)
    fit = Fit("crop", (2 * preset.crop_size)[:2], *numbers, preset.resize_size)
    fit.interpolation = preset.interpolation.value
    return Preprocessing(preset, f"torchvision's {one_line(preset)}", fit)


def inside_detector(model: Any) -> Preprocessing:
    """What one of torchvision's detectors does itself, before it pads a batch."""
    transform = copy.copy(model.transform).eval()
    numbers = _floats(transform.image_mean), _floats(transform.image_std)
    fit = Fit("scale", None, *numbers, [transform.min_size[-1]], transform.max_size)
    if transform.fixed_size:
        fit = Fit("stretch", list(transform.fixed_size[::-1]), *numbers)
    fit.library = "torch"
    return Preprocessing(
        lambda picture: transform.resize(transform.normalize(as_floats(picture) / 255))[0],
        f"torchvision's {one_line(transform)}",
        fit,
    )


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
    if not (getattr(processor, "do_normalize", False) and mean is not None):
        mean, std = 0, 1
    numbers = _floats(mean), _floats(std)
    wide, tall = (list(own(Image.new("RGB", sides)).shape[-2:]) for sides in [(64, 48), (48, 64)])
    if size is None or wide == tall == list(size):
        return Preprocessing(own, text, _fit_of(processor, wide if wide == tall else None, numbers))
    return Preprocessing(
        lambda picture: own(_squeezed(picture, size), do_resize=False, do_center_crop=False),
        _squeezed_text(size) + text,
        Fit("stretch", list(size), *numbers),
    )


def _fit_of(processor: Any, size: list[int] | None, numbers: tuple[Any, Any]) -> Fit:
    """As most processors work. Parity finds one that does not."""
    given = dict(getattr(processor, "size", None) or {})
    fit = Fit("crop" if size else "scale", size, *numbers, library="transformers")
    fit.interpolation = Image.Resampling(int(getattr(processor, "resample", 2))).name.lower()
    if side := given.get("shortest_edge"):
        fit.resize, fit.longest = [side], None if size else given.get("longest_edge")
        if share := getattr(processor, "crop_pct", None):  # ConvNeXt's, which stretches from 384
            fit.resize = [int(side / share)] if side < 384 else [side, side]
    elif given.get("height"):
        fit.resize = [given["height"], given["width"]]
    if size and fit.resize == size:
        fit.mode, fit.resize = "stretch", []
    return fit


def _from_ultralytics(model: Any, size: Size | None) -> Preprocessing:
    from ultralytics.data.augment import LetterBox

    arguments = getattr(model, "args", {})
    trained = (arguments if isinstance(arguments, dict) else vars(arguments)).get("imgsz", 640)
    sides = list(size or np.broadcast_to(trained, 2).tolist())
    stretches = is_of(model, "ultralytics", "RTDETRDetectionModel")
    letterbox: Any = LetterBox((sides[0], sides[1]), scale_fill=stretches)
    return Preprocessing(
        lambda picture: as_floats(letterbox(image=np.array(picture))) / 255,
        f"Ultralytics' LetterBox({sides[0]}x{sides[1]})",
        Fit(
            "stretch" if stretches else "letterbox", sides, _floats(0), _floats(1), library="opencv"
        ),
    )


def _floats(numbers: Any, channels: int = 3) -> list[float]:
    found = np.atleast_1d(numbers).astype(float).tolist()
    return found * channels if len(found) == 1 else found


def _squeezed(picture: Image.Image, size: Size | None) -> Image.Image:
    return picture.resize(size[::-1], Image.Resampling.BILINEAR) if size else picture


def _squeezed_text(size: Size | None) -> str:
    return f"resized to {size[0]}x{size[1]}, then " if size else ""
