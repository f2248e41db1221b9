"""The classifiers of the INT8 benchmark, each with samples to calibrate on and others to judge."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

CLASSIFIERS = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-Atto": "convnext_atto.d2_in1k",
    "DeiT-Tiny": "deit_tiny_patch16_224.fb_in1k",
    "ViT-B": "google/vit-base-patch16-224",
}
GIVEN = 64  # of the photographs, to each quantiser


@dataclass
class Task:
    name: str
    model: torch.nn.Module
    calibration: np.ndarray
    images: np.ndarray
    labels: np.ndarray


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def photographs() -> list[Path]:
    return sorted(Path(os.environ["TRAINOPS_PHOTOS"]).glob("*.jpg"))


def shuffled_photographs() -> list[Path]:
    files = photographs()
    return [files[index] for index in np.random.default_rng(0).permutation(len(files))]


def task_of(name: str) -> Task:
    source, files = CLASSIFIERS[name], shuffled_photographs()
    pictures = (Image.open(file).convert("RGB") for file in files)
    model: Any
    if "/" in source:
        import transformers

        model = _Logits(transformers.AutoModelForImageClassification.from_pretrained(source))
        processor = transformers.AutoImageProcessor.from_pretrained(source)
        x = np.stack([processor(picture).pixel_values[0] for picture in pictures])
    else:
        model = timm.create_model(source, pretrained=True)
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        x = np.stack(list(map(prepare, pictures)))
    labels = np.array([int(file.stem) for file in files])
    return Task(source.rpartition("/")[2], model.eval(), x[:GIVEN], x[GIVEN:], labels[GIVEN:])
