"""Detectors, segmenters and a classifier, each with its library's pre- and post-processing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

import trainops_export
from benchmarks.shapes import NAMES


@dataclass
class Entry:
    model: Any
    before: Callable[[Image.Image], Tensor]
    after: Callable[[Any, Image.Image], Any]  # from the model's result to one picture's answer
    options: dict[str, Any]  # of `export`
    loss: Callable[..., Tensor] | None = None  # unless it is pretrained
    training: tuple[int, int, int] = (128, 4, 150)  # side, batch and steps
    first_label: int = 0
    plain: dict[str, Any] | None = field(default_factory=dict)  # exports the network alone


def classifier(folder: Path, pretrained: bool = True) -> Entry:
    import timm

    model = trainops_export.load_model("timm:resnet18.a1_in1k", pretrained=pretrained)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Entry(model, transform, lambda y, picture: y[0].argmax(), {})


def yolo(folder: Path, side: int = 128, classes: int = len(NAMES)) -> Entry:
    from ultralytics.cfg import get_cfg
    from ultralytics.data.augment import LetterBox
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import nms, ops

    model: Any = DetectionModel("yolo11n.yaml", nc=classes, verbose=False)
    model.args = get_cfg(overrides={"imgsz": side})

    def after(y: Any, picture: Image.Image) -> dict[str, Tensor]:
        (rows,) = nms.non_max_suppression(y[0] if isinstance(y, tuple) else y, 0.25, 0.7)
        boxes = ops.scale_boxes((side, side), rows[:, :4], picture.size[::-1])
        return {"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5].long()}

    def loss(model: Any, x: Tensor, boxes: list[Tensor], labels: list[Tensor], _: Tensor) -> Tensor:
        samples = torch.cat([torch.full((len(own),), n) for n, own in enumerate(labels)])
        sized = torchvision.ops.box_convert(torch.cat(boxes), "xyxy", "cxcywh") / side
        batch = {"img": x, "batch_idx": samples, "cls": torch.cat(labels), "bboxes": sized}
        return model.loss(batch)[0].sum()

    def before(picture: Image.Image) -> Tensor:
        return to_tensor(LetterBox((side, side))(image=np.array(picture)))

    plain = {"outputs": "output_0"}
    return Entry(model, before, after, {"nms": True}, loss, (side, 8, 250), plain=plain)


def detector(name: str, steps: int, folder: Path, **arguments: int) -> Entry:
    given = {"num_classes": len(NAMES) + 1, **arguments}
    model: Any = trainops_export.load_model(f"torchvision:{name}", given, pretrained=False)
    if steps and "resnet50" in name:  # one core trains only the heads of these
        pretrained: Any = trainops_export.load_model("timm:resnet50.a1_in1k")
        model.backbone.body.load_state_dict(pretrained.state_dict(), strict=False)
        model.backbone.body.requires_grad_(False)

    def loss(model: Any, x: Tensor, boxes: list[Tensor], labels: list[Tensor], _: Tensor) -> Tensor:
        targets = [{"boxes": b, "labels": n + 1} for b, n in zip(boxes, labels, strict=True)]
        return torch.stack(list(model(list(x), targets).values())).sum()

    training = 128, 4, steps
    return Entry(model, to_tensor, lambda y, _: y[0], {"nms": True}, loss, training, 1, None)


def detr(folder: Path, pretrained: bool = True) -> Entry:
    import transformers

    name, size = "facebook/detr-resnet-50", {"shortest_edge": 256, "longest_edge": 427}
    model: Any
    if pretrained:
        processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
        model = trainops_export.load_model(f"hf:{name}")
    else:
        processor = transformers.DetrImageProcessor()
        backbone = transformers.AutoConfig.for_model("resnet", out_features=["stage4"])
        untrained: Any = {"backbone": None, "use_timm_backbone": False, "num_labels": 91}
        config = transformers.DetrConfig(backbone_config=backbone, **untrained)
        model = transformers.DetrForObjectDetection(config)
    processor.save_pretrained(folder)
    model.name_or_path = str(folder)

    def after(y: Any, picture: Image.Image) -> dict[str, Tensor]:
        if isinstance(y, tuple):
            y = transformers.utils.ModelOutput(logits=y[0], pred_boxes=y[1])
        return processor.post_process_object_detection(y, 0.25, [picture.size[::-1]])[0]

    def before(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt").pixel_values[0]

    plain = {"outputs": "logits,pred_boxes"}
    return Entry(model, before, after, {"nms": True}, plain=plain)


def _mask(y: Any, picture: Image.Image) -> Tensor:
    y = y["out"] if isinstance(y, dict) else y
    return F.interpolate(y, picture.size[::-1], mode="bilinear")[0].argmax(0)


def deeplab(folder: Path, side: int = 128, classes: int = len(NAMES) + 1) -> Entry:
    name = "deeplabv3_mobilenet_v3_large"
    arguments = {"num_classes": classes}
    model = trainops_export.load_model(f"torchvision:{name}", arguments, pretrained=False)
    preset = vars(model)["trainops_transform"]
    preset.resize_size = [side]

    def loss(model: Any, x: Tensor, boxes: Any, labels: Any, masks: Tensor) -> Tensor:
        return F.cross_entropy(model(preset(x))["out"], masks)

    return Entry(model, preset, _mask, {"mask": True}, loss, (128, 4, 100))


class UNet(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        block = partial(torchvision.ops.Conv2dNormActivation, out_channels=widths[0])
        self.down = nn.Sequential(block(channels), block(widths[0]))
        self.inner = UNet(widths[0], widths[1:]) if widths[1:] else None
        self.up = nn.Sequential(block(sum(widths[:2])), block(widths[0]))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.inner:
            x = torch.cat([x, F.interpolate(self.inner(F.max_pool2d(x, 2)), scale_factor=2.0)], 1)
        return self.up(x)


def unet(folder: Path, side: int = 128) -> Entry:
    model = nn.Sequential(UNet(3, (16, 32, 64, 128)), nn.Conv2d(16, len(NAMES) + 1, 1))

    def loss(model: Any, x: Tensor, boxes: Any, labels: Any, masks: Tensor) -> Tensor:
        return F.cross_entropy(model(x), masks)

    def before(picture: Image.Image) -> Tensor:
        return to_tensor(picture.resize((side, side), Image.Resampling.BILINEAR))

    steps = trainops_export.ImageFolder("", mean=0, std=1)
    options = {"mask": True, "preprocess": steps, "example_inputs": torch.zeros(1, 3, side, side)}
    return Entry(model, before, _mask, options, loss, (64, 4, 150))


_SMALL: dict[str, Any] = {"min_size": 128, "max_size": 213}
MODELS: dict[str, Callable[[Path], Entry]] = {
    "ResNet-18": classifier,
    "YOLO11n": yolo,
    "U-Net": unet,
    "DeepLabV3": deeplab,
    "DETR": detr,
    "Faster R-CNN": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn", 100, **_SMALL),
    "SSDlite": partial(detector, "ssdlite320_mobilenet_v3_large", 100),
    "RetinaNet": partial(detector, "retinanet_resnet50_fpn", 80, **_SMALL),
    "FCOS": partial(detector, "fcos_resnet50_fpn", 80, **_SMALL),
}
# With random weights, for timing alone.
FULL_SIZE: dict[str, Callable[[Path], Entry]] = {
    "ResNet-18": partial(classifier, pretrained=False),
    "YOLO11n": partial(yolo, side=640, classes=80),
    "U-Net": partial(unet, side=512),
    "DeepLabV3": partial(deeplab, side=520, classes=21),
    "DETR": partial(detr, pretrained=False),
    "Faster R-CNN": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn", 0, num_classes=91),
    "SSDlite": partial(detector, "ssdlite320_mobilenet_v3_large", 0, num_classes=91),
    "RetinaNet": partial(detector, "retinanet_resnet50_fpn", 0, num_classes=91),
    "FCOS": partial(detector, "fcos_resnet50_fpn", 0, num_classes=91),
}
