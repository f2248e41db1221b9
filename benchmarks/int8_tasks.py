"""The models of the INT8 benchmark, each with samples to calibrate on and others to judge."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import fashion

PRETRAINED = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
)
TRAINED = ("repvgg_a0",)
CALIBRATION, JUDGED_FASHION = 64, 5000
BATCH = 128


@dataclass
class Task:
    name: str
    model: torch.nn.Module
    calibration: np.ndarray
    images: np.ndarray
    labels: np.ndarray


def task_of(name: str, cache: Path) -> Task:
    return _on_photographs(name) if name in PRETRAINED else _on_clothes(name, cache)


def photographs() -> list[Path]:
    return sorted(Path(os.environ["TRAINOPS_PHOTOS"]).glob("*.jpg"))


def _on_photographs(name: str) -> Task:
    model, files = timm.create_model(name, pretrained=True).eval(), photographs()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    x = np.stack([prepare(Image.open(file).convert("RGB")) for file in files])
    labels = np.array([int(file.stem) for file in files])
    return Task(name, model, x[:CALIBRATION], x[CALIBRATION:], labels[CALIBRATION:])


def _on_clothes(name: str, cache: Path) -> Task:
    x, labels = (part[:JUDGED_FASHION].contiguous().numpy() for part in _clothes("t10k"))
    calibration = _clothes("train")[0][: 4 * CALIBRATION].contiguous().numpy()
    return Task(name, _trained(name, cache), calibration, x, labels)


def _clothes(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Padded to 3x32x32, and normalised."""
    pixels, labels = fashion.load(part)
    return ((F.pad(pixels, [2] * 4) / 255 - 0.22) / 0.33).expand(-1, 3, -1, -1), labels


def _trained(name: str, cache: Path) -> torch.nn.Module:
    """timm's network after one epoch. The weights are kept in `cache`."""
    torch.manual_seed(0)
    model, file = timm.create_model(name, num_classes=10), cache / f"fashion-{name}.pt"
    if not file.exists():
        images, labels = _clothes("train")
        batches = torch.randperm(len(labels)).split(BATCH)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(
                model(images[batch].contiguous()), labels[batch], label_smoothing=0.1
            ).backward()
            optimizer.step()
            schedule.step()
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval()
