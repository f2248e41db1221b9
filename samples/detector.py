"""Trains a small FCOS with SyncBN and replayed graphs, then exports a file that gives boxes.

    torchrun --standalone --nproc-per-node 2 samples/detector.py

A picture holds one to three coloured boxes on noise, and a box's class is its colour.
"""

import argparse
import os
from pathlib import Path

import onnxruntime
import torch
import torch.distributed as dist
from rich.console import Console
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import Conv2dNormActivation, box_iou
from torchvision.transforms.functional import to_pil_image

import trainops
import trainops_export

COLOURS, SIDE, WIDTH, BATCH = 3, 64, 32, 8
Target = dict[str, Tensor]


class Backbone(nn.Sequential):
    out_channels = WIDTH

    def __init__(self) -> None:
        sizes = (3, WIDTH // 2, 2), (WIDTH // 2, WIDTH, 2), (WIDTH, WIDTH, 2), (WIDTH, WIDTH, 1)
        super().__init__(*(Conv2dNormActivation(a, b, stride=stride) for a, b, stride in sizes))


def make_model() -> nn.Module:
    """As in torchvision's own detectors, class 0 is the background."""
    anchors, head = AnchorGenerator(((8,),), ((1.0,),)), FCOSHead(WIDTH, 1, COLOURS + 1, 1)
    return FCOS(Backbone(), COLOURS + 1, SIDE, SIDE, None, None, anchors, head, score_thresh=0.4)


def draw(generator: torch.Generator) -> tuple[Tensor, Target]:
    picture = 0.4 * torch.rand(3, SIDE, SIDE, generator=generator)
    count = int(torch.randint(1, 4, (), generator=generator))
    corners = torch.randint(SIDE - 28, (count, 2), generator=generator)
    boxes = torch.cat(
        [corners, corners + torch.randint(16, 28, (count, 2), generator=generator)], 1
    )
    colours = torch.randperm(COLOURS, generator=generator)[:count]
    for (left, top, right, bottom), colour in zip(boxes.tolist(), colours, strict=True):
        picture[colour, top:bottom, left:right] += 0.6
    return picture, {"boxes": boxes.float(), "labels": colours + 1}


def train(steps: int, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    model = make_model().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainops.capture_module(trainops.convert_sync_batchnorm(model, fuse=True))
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps)
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        batch = [draw(generator) for _ in range(BATCH)]
        pictures = [picture.to(device) for picture, _ in batch]
        targets = [{name: x.to(device) for name, x in target.items()} for _, target in batch]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            losses = ddp(pictures, targets)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        schedule.step()
    return model


def deploy(model: nn.Module, folder: Path) -> float:
    """Returns the share of unseen boxes that the file finds."""
    generator, path = torch.Generator().manual_seed(0), folder / "detector.onnx"
    held_out = [draw(generator) for _ in range(16)]
    (data := folder / "detector-pictures").mkdir(parents=True, exist_ok=True)
    for number, (picture, _) in enumerate(held_out[:4]):
        to_pil_image(picture).save(data / f"{number}.png")
    Console().print(trainops_export.export(model, None, path, data=data, preprocess=True, nms=True))

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pictures = (255 * torch.stack([picture for picture, _ in held_out])).byte().permute(0, 2, 3, 1)
    outputs = map(torch.from_numpy, session.run(None, {"pictures": pictures.numpy()}))
    found = []
    for (_, target), count, boxes, _, labels in zip(held_out, *outputs, strict=True):
        overlaps = box_iou(target["boxes"], boxes[:count]) > 0.5
        found += (overlaps & (target["labels"][:, None] == labels[:count])).any(1).tolist()
    print(f"ONNX Runtime finds {sum(found)} of {len(found)} unseen boxes.")
    return sum(found) / len(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("outputs"))
    options, device = parser.parse_args(), torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun --standalone --nproc-per-node 2.")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model, rank = train(options.steps, device), dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        print(trainops.fusion_report(model))
        deploy(model, options.output)


if __name__ == "__main__":
    main()
