"""Makes a model return chosen outputs, or a box and scores for each anchor."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..core._errors import ExportError, listing
from ..graph._pipeline import Suppression
from . import _torchvision_detectors as torchvision_detectors
from ._declared import is_of
from ._inputs import Tensors
from ._torch_model import Changed, Model, named_outputs, user_module

Outputs = str | Sequence[str] | Mapping[str, str]


def parse_outputs(given: Outputs | None) -> dict[str, str]:
    """The new name of each output that is kept."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = ",".join([given] if isinstance(given, str) else given).split(",")
        parts = (text.partition("=") for text in texts if text.strip())
        pairs = [(old.strip(), (new if equals else old).strip()) for old, equals, new in parts]
    if not pairs or not all(old and re.fullmatch(r"[^\W\d][\w.\-/]*", new) for old, new in pairs):
        raise ExportError(
            f"Write --outputs like logits,aux=side: names from a letter on, not {given}."
        )
    if any(len(set(names)) < len(pairs) for names in zip(*pairs, strict=True)):
        raise ExportError(f"--outputs has a name twice: {given}.")
    return dict(pairs)


def with_outputs(model: Model, names: Mapping[str, str]) -> Model:
    def change(module: nn.Module, dtype: torch.dtype) -> Callable[..., Tensors]:
        @wraps(original := module.forward)
        def forward(*args: Any, **kwargs: Any) -> Tensors:
            found = named_outputs(original(*args, **kwargs), strict=False)
            if missing := [name for name in names if name not in found]:
                raise ExportError(
                    f"The model has no output {missing[0]}. It has {listing(list(found), 20)}."
                )
            return {new: found[old] for old, new in names.items()}

        return forward

    return Changed(model, change) if names else model


def own_suppression(model: Model) -> Suppression:
    """With the model's own thresholds where it has any."""
    module: Any = user_module(model)
    if torchvision_detectors.is_one(module):
        return torchvision_detectors.suppression_of(module)
    if is_of(module, "ultralytics", "DetectionModel"):
        return Suppression(0.25, 1.0 if _needs_no_nms(module) else 0.7, 300, "best")
    if hasattr(module, "config") and type(module).__name__.endswith("ForObjectDetection"):
        return Suppression(0.25, 1.0, 300, clip="never")  # trained to give each object once
    return Suppression(0.25, 0.7, 300)


def with_anchors(model: Model) -> Model:
    """It returns corners in its input's pixels and scores for each class, in turn."""
    module: Any = user_module(model)
    if torchvision_detectors.is_one(module):
        return Changed(model, torchvision_detectors.without_selection(module))

    def change(module: nn.Module, dtype: torch.dtype) -> Callable[..., Tensors]:
        original = module.forward

        def forward(x: torch.Tensor) -> Tensors:
            boxes, scores = _decoded(module, named_outputs(original(x), strict=False), x)
            return {"anchor_boxes": boxes, "anchor_scores": scores}

        return forward

    return Changed(model, change)


def _decoded(module: Any, found: Tensors, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if {"boxes", "scores"} <= found.keys():
        boxes, scores = found["boxes"], found["scores"]
        if scores.ndim == 3 and boxes.shape in ((*scores.shape[:2], 4), (*scores.shape, 4)):
            return boxes, scores
    elif {"logits", "pred_boxes"} <= found.keys() and hasattr(module, "config"):
        logits, boxes = found["logits"], _corners(found["pred_boxes"])
        sides = x.shape[3], x.shape[2]
        boxes = torch.stack([boxes[..., i] * sides[i % 2] for i in range(4)], -1)
        if logits.shape[-1] == module.config.num_labels:
            return boxes, logits.sigmoid()
        scores = logits.softmax(-1)[..., :-1]  # the last class is "no object"
        return boxes, scores
    elif is_of(module, "ultralytics", "DetectionModel"):
        y, head = next(iter(found.values())), module.model[-1]
        if type(head).__name__ not in ("Detect", "v10Detect"):
            raise ExportError(
                f"--nms knows Ultralytics' Detect head, and would drop what {type(head).__name__} "
                "adds to it. Leave it out, and choose the raw tensors with --outputs."
            )
        if _needs_no_nms(module):
            return y[..., :4], F.one_hot(y[..., 5].long(), head.nc) * y[..., 4:5]
        return _corners(y[:, :4].transpose(1, 2)), y[:, 4:].transpose(1, 2)
    shapes = [f"{name} {list(y.shape)}" for name, y in found.items()]
    raise ExportError(
        "--nms needs the outputs boxes (batch, anchors, 4), as corners in the input's pixels, and "
        f"scores (batch, anchors, classes). The model has {listing(shapes, 8)}. Name them with "
        "--outputs OLD=boxes,OLD=scores."
    )


def _needs_no_nms(module: Any) -> bool:
    return bool(getattr(module.model[-1], "end2end", False))


def _corners(boxes: torch.Tensor) -> torch.Tensor:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], -1)


def class_names(model: Model) -> dict[int, str]:
    module: Any = user_module(model)
    names = getattr(getattr(module, "config", None), "id2label", getattr(module, "names", None))
    names = dict(enumerate(names)) if isinstance(names, list | tuple) else names
    return {int(n): str(name) for n, name in names.items()} if isinstance(names, dict) else {}
