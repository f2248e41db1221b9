"""Photographs with shapes drawn on them, and a brief training to find those."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

NAMES = "disc", "square"
Batch = tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor], torch.Tensor]


def with_shapes(photo: Path, seed: int) -> tuple[Image.Image, np.ndarray, np.ndarray, Image.Image]:
    """The picture, its boxes, their classes from 0, and a mask with classes from 1."""
    random, picture = np.random.default_rng(seed), Image.open(photo).convert("RGB")
    mask, boxes = Image.new("L", picture.size), []
    labels = random.integers(len(NAMES), size=random.integers(1, 4))
    for label in labels.tolist():
        side = int(random.uniform(0.25, 0.5) * min(picture.size))
        left, top = (int(random.integers(length - side)) for length in picture.size)
        boxes.append(box := [left, top, left + side, top + side])
        colour = np.roll([235, 20, 20], -label) + random.integers(-20, 20, 3)
        for canvas, fill in (picture, tuple(colour.tolist())), (mask, label + 1):
            pen = ImageDraw.Draw(canvas)
            (pen.rectangle if label else pen.ellipse)(box, fill=fill)
    return picture, np.array(boxes, np.float32), labels, mask


def batches(photos: list[Path], side: int, size: int) -> Iterator[Batch]:
    """Square pictures from 0 to 1."""
    random = np.random.default_rng(0)
    while True:
        pixels, boxes, labels, masks = [], [], [], []
        for seed in random.integers(10**3, 10**9, size).tolist():
            picture, corners, classes, mask = with_shapes(photos[seed % len(photos)], seed)
            pixels.append(np.array(picture.resize((side, side))))
            masks.append(np.array(mask.resize((side, side), Image.Resampling.NEAREST)))
            boxes.append(torch.tensor(corners * side / np.array(2 * picture.size, np.float32)))
            labels.append(torch.tensor(classes))
        x = torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255
        yield x, boxes, labels, torch.tensor(np.stack(masks)).long()


def train(model: nn.Module, loss: Callable[..., Any], data: Iterator[Batch], steps: int) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rate = 3e-4 if len(weights) < len(list(model.parameters())) / 2 else 3e-3  # heads alone
    optimiser = torch.optim.AdamW(weights, rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for layer in model.train().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train(layer.weight.requires_grad).momentum = 0.2  # so the statistics keep up
    for _, batch in zip(range(steps), data, strict=False):
        optimiser.zero_grad()
        loss(model, *batch).backward()
        nn.utils.clip_grad_norm_(weights, 10)
        optimiser.step()
        schedule.step()
    model.eval()
