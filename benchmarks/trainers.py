"""Steps in loops that we did not write: torchvision's detectors, Lightning and Ultralytics."""

import functools
import gc
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import models

import trainops

from .jobs import alone, side_by_side
from .measure import nccl_group
from .table import Table

VARIANTS = "trainops", "BatchNorm2d, captured", "BatchNorm2d, eager"
# Heights and widths that are common in COCO, and how often each is drawn.
_SIZES = {
    (480, 640): 25,
    (427, 640): 20,
    (640, 480): 9,
    (640, 427): 6,
    (375, 500): 4,
    (360, 640): 2,
}
WARM_UP, WARM_UP_FOR_SIZES, STEPS = 22, 54, 40
DEVICE = "cuda"


class Timed(Exception):
    """Ends a loop, with its milliseconds a step."""


class Clock:
    """Waits for the GPU once after the warm-up, and once at the end."""

    def __init__(self, warm_up: int, settling: int = 2) -> None:
        self._settling = settling  # the steps that follow the wait for a turn
        self._steps, self._start, self._turn = -warm_up, 0.0, ExitStack()

    def tick(self, *_: Any) -> None:
        self._steps += 1
        if self._steps == -self._settling:
            self._turn.enter_context(alone())
        if self._steps in (0, STEPS):
            torch.get_device_module(DEVICE).synchronize()
            start, self._start = self._start, time.perf_counter()
        if self._steps == STEPS:
            self._turn.close()
            raise Timed(1e3 * (self._start - start) / STEPS)


def _prepared(model: nn.Module, variant: str) -> nn.Module:
    if variant == "trainops":
        trainops.convert_sync_batchnorm(model, dist.group.WORLD, fuse=True)
    return model if "eager" in variant else trainops.capture_module(model)


def detector(name: str, variant: str) -> None:
    core = models.get_model(name, weights_backbone=None)
    core.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = DistributedDataParallel(_prepared(core, variant), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, fused=True)
    draws, clock = random.Random(0), Clock(WARM_UP_FOR_SIZES)
    while True:
        sizes = draws.choices(list(_SIZES), list(_SIZES.values()), k=2)
        images = [torch.rand(3, *size, device=DEVICE) for size in sizes]
        corners = [150 * torch.rand(draws.randint(1, 13), 4, device=DEVICE) for _ in sizes]
        targets = [
            {"boxes": c.view(-1, 2, 2).cumsum(1).flatten(1), "labels": 1 + c[:, 0].long() // 2}
            for c in (each + 1 for each in corners)
        ]
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            losses = model(images, targets)
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        clock.tick()


def lightning(variant: str) -> None:
    import lightning.pytorch as pl

    from trainops.trainers.lightning import SyncBNPlugin

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = models.resnet50().to(memory_format=torch.channels_last)

        def training_step(self, batch: Any) -> torch.Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            clock.tick()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 1e-3, 0.9, fused=True)

    clock, module, is_ours = Clock(WARM_UP), Classifier(), variant == "trainops"
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=1,
        strategy=pl.strategies.DDPStrategy(gradient_as_bucket_view=True),
        plugins=[SyncBNPlugin(process_group=dist.group.WORLD)] if is_ours else [],
        precision="bf16-mixed",
        max_steps=WARM_UP + STEPS,
        barebones=True,
    )
    images = torch.randn(16, 224, 224, 3, device=DEVICE).permute(0, 3, 1, 2)
    batch = images, torch.randint(1000, (16,), device=DEVICE)
    trainer.fit(module if is_ours else _prepared(module, variant), itertools.repeat(batch))  # type: ignore[arg-type]


def ultralytics(variant: str) -> None:
    from ultralytics import YOLO

    from trainops.trainers.ultralytics import attach

    multiprocessing.set_start_method("fork", force=True)  # the loader's, as in a user's script
    model, clock = YOLO("yolo11n.yaml"), Clock(WARM_UP, 16)  # its loader runs ahead
    if "eager" not in variant:
        attach(model, skip=[] if variant == "trainops" else [nn.BatchNorm2d])
    model.add_callback("on_train_batch_end", clock.tick)
    with tempfile.TemporaryDirectory() as folder:
        data = _draw_boxes(Path(folder), 16 * (WARM_UP + STEPS))
        options = {"batch": 16, "cache": True, "plots": False, "amp": "bf16"}
        model.train(data=data, project=folder, device=DEVICE, **options)


def _draw_boxes(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for index, split in enumerate(["val"] * 16 + ["train"] * count):
        pixels, boxes = np.zeros((480, 640, 3), np.uint8), rng.uniform(0.2, 0.4, (7, 4))
        for x, y, width, height in (boxes * [640, 480, 320, 240]).astype(int):
            pixels[y - height : y + height, x - width : x + width] = rng.integers(256, size=3)
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"images/{split}/{index}.jpg")
        np.savetxt(folder / f"labels/{split}/{index}.txt", np.c_[np.zeros(7), boxes], "%g")
    text = f"path: {folder}\ntrain: images/train\nval: images/val\nnc: 80\n"
    (data := folder / "data.yaml").write_text(text)
    return data


LOOPS: dict[str, Callable[[str], None]] = {
    "RetinaNet v2, 2 pictures": functools.partial(detector, "retinanet_resnet50_fpn_v2"),
    "Faster R-CNN v2, 2 pictures": functools.partial(detector, "fasterrcnn_resnet50_fpn_v2"),
    "Lightning, ResNet-50, batch 16": lightning,
    "Ultralytics, YOLO11n, batch 16": ultralytics,
}


def measure(name: str, variant: str) -> tuple[str, str, float]:
    nccl_group()
    gc.collect()
    torch.manual_seed(0)
    try:
        LOOPS[name](variant)
    except Timed as end:
        return name, variant, end.args[0]
    raise RuntimeError(f"{name} ended before its last step.")


def run(names: list[str] | None = None) -> list[Table]:
    nccl_group()
    table = Table(
        "Steps in other people's loops: wall time, milliseconds",
        f"The mean of {STEPS} steps, in bf16 and with each model's own loss. torchvision's "
        f"detectors draw six sizes of picture that are common in COCO, after {WARM_UP_FOR_SIZES} "
        "steps of warm-up. They and Lightning run under DDP. Ultralytics runs in one process, with "
        "its own loader and augmentation.",
    )
    chosen = [name for name in LOOPS if not names or name.lower().startswith(tuple(names))]
    jobs = [functools.partial(measure, name, variant) for name in chosen for variant in VARIANTS]
    found = iter(side_by_side(jobs))
    for name in chosen:
        times = {variant: next(found)[-1] for variant in VARIANTS}
        ratio = times[VARIANTS[-1]] / times["trainops"]
        table.rows.append({"step": name, **times, "speed-up on eager": ratio})
    return [table]


if __name__ == "__main__":
    print(*run(sys.argv[1:]), sep="\n")
