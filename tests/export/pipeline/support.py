"""Tiny detectors and segmenters, and their pipelines as torchvision's functions compute them."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import ops

from tests.export.models import randomised, run_file

SIZES = (40, 56), (40, 56), (61, 33), (24, 24)
OUTPUTS = "output_0=boxes,output_1=scores"


def picture(height, width, seed=0):
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC), float)
    return (pixels + random.normal(0, 20, pixels.shape)).clip(0, 255).astype(np.uint8)


def write_pictures(folder, sizes=SIZES):
    folder.mkdir(parents=True)
    for index, size in enumerate(sizes):
        Image.fromarray(picture(*size, index)).save(folder / f"{index}.png")
    return folder


def answers(path, *pictures):
    return [torch.from_numpy(y) for y in run_file(path, torch.from_numpy(np.stack(pictures)))]


class Detector(nn.Module):
    """Boxes that overlap much, around a grid of 8 x 8, and scores of three classes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 7, 3, 1, 1)
        self.body = randomised(nn.Sequential(*layers))
        self.register_buffer("grid", torch.cartesian_prod(*2 * [torch.arange(2.0, 32, 4)]).flip(1))

    def forward(self, x):
        y = (3 * self.body(x)).flatten(2).transpose(1, 2).sigmoid()
        return torch.cat([self.grid - 12 * y[..., :2], self.grid + 12 * y[..., 2:4]], 2), y[..., 4:]


def segmenter(classes=3):
    torch.manual_seed(0)
    last = nn.Conv2d(8, classes, 3, padding=1, bias=False)
    model = randomised(nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), last))
    model[0].weight.data *= 10  # so that the picture decides, and not the biases
    return model


def letterboxed(pixels, side=32):
    """The input with a mean of 0.5 and a deviation of 0.25, and the picture's place in it."""
    height, width = (round(n * side / max(pixels.shape[:2])) for n in pixels.shape[:2])
    top, left = (side - height) // 2, (side - width) // 2
    canvas = Image.new("RGB", (side, side), (114, 114, 114))
    canvas.paste(Image.fromarray(pixels).resize((width, height), Image.BILINEAR), (left, top))
    x = torch.tensor(np.array(canvas)).permute(2, 0, 1)[None].double()
    return (x / 255 - 0.5) / 0.25, (top, left, height, width)


def detected(pixels, score, iou, most):
    x, (top, left, height, width) = letterboxed(pixels)
    boxes, scores = (y[0].detach() for y in Detector().double()(x))
    anchors, labels = torch.where(scores > score)
    boxes, scores = boxes[anchors], scores[anchors, labels]
    kept = ops.batched_nms(boxes, scores, labels, iou)[:most]
    boxes = boxes[kept] - torch.tensor([left, top] * 2)
    boxes *= torch.tensor([pixels.shape[1] / width, pixels.shape[0] / height] * 2)
    return ops.clip_boxes_to_image(boxes, pixels.shape[:2]), scores[kept], labels[kept]


def segmented(pixels, model):
    x, (top, left, height, width) = letterboxed(pixels)
    scores = F.interpolate(model.double()(x), 32, mode="bilinear")
    scores = scores[..., top : top + height, left : left + width]
    return F.interpolate(scores, pixels.shape[:2], mode="bilinear")[0].detach()


def assert_detections(found, row, boxes, scores, labels, pixels=1e-3, off=1e-5):
    count = int(found[0][row])
    assert count == len(scores) and not any(y[row, count:].any() for y in found[1:])
    assert found[3][row, :count].tolist() == labels.tolist()
    torch.testing.assert_close(found[2][row, :count].double(), scores.double(), rtol=0, atol=off)
    torch.testing.assert_close(found[1][row, :count].double(), boxes.double(), rtol=0, atol=pixels)
