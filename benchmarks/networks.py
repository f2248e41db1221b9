"""The networks of `fused_models`. timm, segmentation_models_pytorch and Ultralytics add theirs."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models

import trainops

from .workloads import CLASSES, RESNETS, Workload


class UNet(nn.Module):
    """The textbook one, with max pools, nearest upsampling and widths from 32."""

    def __init__(self, levels: int, sides: int) -> None:
        super().__init__()
        kinds: Any = (
            (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d),
            (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d),
        )
        conv, norm, pool = kinds[sides - 2]

        def level(inputs: int, outputs: int) -> nn.Module:
            pairs = (inputs, outputs), (outputs, outputs)
            parts = [
                (conv(i, o, 3, padding=1, bias=False), norm(o), nn.ReLU(True)) for i, o in pairs
            ]
            return nn.Sequential(*parts[0], *parts[1])

        widths = [32 << index for index in range(levels)]
        self.down = nn.ModuleList(level(*pair) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(level(3 * width, width) for width in widths[-2::-1])
        self.pool, self.head = pool(2), conv(32, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(x := level(self.pool(x) if skips else x))
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([skip, F.interpolate(x, scale_factor=2)], 1))
        return self.head(x)


class _FaceBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()

        def conv(width: int, size: int, step: int) -> list[nn.Module]:
            return [
                nn.Conv2d(width, outputs, size, step, size // 2, bias=False),
                nn.BatchNorm2d(outputs),
            ]

        first, second = conv(inputs, 3, 1), conv(outputs, 3, stride)
        self.main = nn.Sequential(nn.BatchNorm2d(inputs), *first, nn.PReLU(outputs), *second)
        self.shortcut = nn.Sequential(*(conv(inputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


def _iresnet18() -> nn.Module:
    """The backbone of the ArcFace paper."""
    stem = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)
    stages = [
        (_FaceBlock(i, o, 2), _FaceBlock(o, o, 1)) for i, o in pairwise([64, 64, 128, 256, 512])
    ]
    head = nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 49, 512), nn.BatchNorm1d(512)
    return nn.Sequential(*stem, *(block for stage in stages for block in stage), *head)


def _made_on_the_cpu(module: str, name: str, *args: Any, **options: Any) -> nn.Module:
    """Some run a forward, or read a tensor, as they are built."""
    with torch.device("cpu"):
        return getattr(importlib.import_module(module), name)(*args, **options).cuda()


def _yolo_loss(model: Any) -> Callable[[Any, Tensor], Tensor]:
    """Ultralytics' own, with seven boxes a picture, as in COCO."""
    from ultralytics.cfg import get_cfg

    network = getattr(model.module, "_orig_mod", model.module)
    network.args = get_cfg()
    criterion = network.init_criterion()

    def loss(output: Any, labels: Tensor) -> Tensor:
        pictures = torch.arange(len(labels), device=labels.device).repeat_interleave(7)
        boxes = 0.2 + 0.4 * torch.rand(len(pictures), 4, device=labels.device)
        batch = {"batch_idx": pictures, "cls": labels[pictures, None], "bboxes": boxes}
        return criterion(output, batch)[0].sum() / len(labels)

    return loss


class _Coarse(nn.Module):
    """torchvision's segmenter without its last resize."""

    def __init__(self, make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.whole: Any = make()

    def forward(self, x: Tensor) -> Tensor:
        return self.whole.classifier(self.whole.backbone(x)["out"])


def with_pixel_loss(workload: Workload) -> Workload | None:
    if not workload.name.startswith("DeepLabV3 "):
        return None
    make = functools.partial(_Coarse, workload.make)
    return replace(workload, make=make, make_loss=lambda _: trainops.pixel_cross_entropy)


def workloads() -> list[Workload]:
    def torchvision(name: str, **options: Any) -> Any:
        return functools.partial(models.get_model, name, **options)

    def other(*args: Any, **options: Any) -> Any:
        return functools.partial(_made_on_the_cpu, *args, **options)

    segmenter = functools.partial(Workload, side=512, labels_pixels=True)
    deeplab = functools.partial(torchvision, weights_backbone=None)
    found = [
        segmenter("DeepLabV3 on MobileNetV3", deeplab("deeplabv3_mobilenet_v3_large"), 4),
        segmenter("DeepLabV3 on ResNet-50", deeplab("deeplabv3_resnet50"), 2),
        segmenter("U-Net", functools.partial(UNet, 5, 2), 4),
        segmenter("U-Net at 96^3", functools.partial(UNet, 4, 3), 2, side=96, sides=3),
        Workload("MobileNetV2", models.mobilenet_v2, 128),
        Workload("MobileNetV3-Large", models.mobilenet_v3_large, 128),
        Workload("EfficientNet-B0", models.efficientnet_b0, 128),
        RESNETS[1],
        Workload("DenseNet-121", models.densenet121, 32),
        Workload("RegNetY-800MF", models.regnet_y_800mf, 64),
        Workload("IResNet-18 at 112x112", _iresnet18, 128, 112),
    ]
    if importlib.util.find_spec("timm"):
        names = {"RepVGG-A2": "repvgg_a2", "HRNet-W18-small": "hrnet_w18_small"}
        found += [Workload(n, other("timm", "create_model", own), 64) for n, own in names.items()]
    if importlib.util.find_spec(package := "segmentation_models_pytorch"):
        options = {"encoder_name": "resnet18", "encoder_weights": None, "classes": CLASSES}
        for name in "Unet", "DeepLabV3Plus":
            found.append(
                segmenter(f"smp's {name} on ResNet-18", other(package, name, **options), 8)
            )
    if importlib.util.find_spec("ultralytics"):
        yolo = other("ultralytics.nn.tasks", "DetectionModel", "yolo11n.yaml", verbose=False)
        found.append(Workload("YOLO11n at 640x640", yolo, 32, 640, make_loss=_yolo_loss))
    return found
