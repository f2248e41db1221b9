"""From a picture to a model's input: as the model declares it, or as the user says."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image
from torch import nn

from ..core._errors import ExportError, check_choice, explained
from ..graph._pipeline import Fit
from ._declared import Preprocessing, declared_by, one_line
from ._fit import Size, prepared
from ._images import ImageFolder

FITS = ("crop", "stretch", "letterbox")


def flags_of(folder: ImageFolder) -> list[str]:
    names = "mean", "std", "resize", "interpolation", "fit"
    return [name for name in names if getattr(folder, name) is not None]


def preprocessing_for(
    folder: ImageFolder,
    model: nn.Module | None,
    channels: int | None,
    size: Size | None,
    usual_fit: str = "crop",
) -> Preprocessing:
    """`channels` and `size` are what the input must have, where that is known."""
    flags = flags_of(folder)
    if folder.transform is not None:
        if flags:
            raise ExportError(f"A transform leaves nothing for {', '.join(flags)} to do.")
        if isinstance(folder.transform, Preprocessing):
            return folder.transform
        return Preprocessing(folder.transform, f"the given {one_line(folder.transform)}")
    declared = None if model is None else declared_by(model, size)
    own = declared.fit if declared else None
    if declared and (not flags or (own and flags == ["fit"] and folder.fit == own.mode)):
        return declared
    if declared and size is None:
        size = tuple(declared.apply(Image.new("RGB", (256, 256))).shape[-2:])
    fit = _from_flags(folder, own, channels, size, usual_fit)
    return Preprocessing(partial(prepared, fit), str(fit), fit, is_declared=False)


def _from_flags(
    folder: ImageFolder, own: Fit | None, channels: int | None, size: Size | None, usual_fit: str
) -> Fit:
    mean = own.mean if own and folder.mean is None else folder.mean
    std = own.std if own and folder.std is None else folder.std
    if mean is None or std is None:
        raise ExportError(
            "Nothing declares how the pictures are to be prepared. Give --mean and --std as in "
            "training: 0.485,0.456,0.406 and 0.229,0.224,0.225 are ImageNet's, and 0 and 1 leave "
            "pixels from 0 to 1. In Python, give an ImageFolder."
        )
    if size is None:
        raise ExportError("The pictures need a size. Give --input, like 1x3x224x224.")
    channels = channels or (len(own.mean) if own else 3)
    if channels not in (1, 3):
        raise ExportError(f"Pictures have 1 or 3 channels, but the input has {channels}.")
    numbers = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
    if min(numbers[1]) <= 0:
        raise ExportError(f"--std must be above 0, not {std}.")

    usual_fit = own.mode.replace("scale", "stretch") if own else usual_fit
    check_choice("--fit", mode := folder.fit or ("crop" if folder.resize else usual_fit), FITS)
    fit = Fit(mode, list(size), *numbers)
    if own:
        fit = replace(fit, interpolation=own.interpolation, library=own.library)
        fit.resize = own.resize if mode == own.mode else []
    if folder.interpolation:
        check_choice("The interpolation", folder.interpolation, ("bilinear", "bicubic", "nearest"))
        fit.interpolation, fit.library = folder.interpolation, "pillow"
    if folder.resize is not None:
        if mode != "crop":
            raise ExportError(f"--resize is for --fit crop. A {mode} has the input's size.")
        if not min(size) <= folder.resize <= 8 * min(size):
            raise ExportError(
                f"--resize must be from {min(size)}, the input's side, to 8 times that."
            )
        fit.resize = [folder.resize]
    return fit


def _per_channel(name: str, given: float | Sequence[float], channels: int) -> list[float]:
    with explained(f"--{name} must be numbers"):
        values = np.array(given, float).ravel()
    if len(values) not in (1, channels) or not np.isfinite(values).all():
        raise ExportError(f"--{name} needs one number, or {channels} for the channels: {given}.")
    return np.broadcast_to(values, channels).tolist()
