"""Real training steps: DDP, an optimiser, a schedule, and a new batch each time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import models

import trainops

from .measure import Step, nccl_group
from .peers import convert_to_torch_sync

METHOD = (
    "A real step of torchvision's models: DDP (gradient_as_bucket_view, no broadcast_buffers), "
    "bf16 autocast, channels-last, SGD with momentum "
    "(fused; SparseSGD with the head), a cosine schedule, and another batch each time, from the "
    'GPU\'s memory. "trainops" is convert_sync_batchnorm(model, group, fuse=True); BatchNorm2d '
    "does not synchronise. Medians of rounds in which the variants take turns, each after one "
    "step that fills the GPU's queue."
)
CLASSES, _EMBEDDING, _BATCHES = 21, 512, 4


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], nn.Module]
    batch: int
    side: int = 224
    identities: int = 0  # of a sampled ArcFace head
    make_loss: Callable[[Any], Callable[[Any, Tensor], Tensor]] | None = None  # from the model
    sides: int = 2
    labels_pixels: bool = False
    is_last: bool = True  # channels-last

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch}{'' if self.is_last else ', NCHW'}"

    def layout(self) -> torch.memory_format:
        last = torch.channels_last if self.sides == 2 else torch.channels_last_3d
        return last if self.is_last else torch.contiguous_format


def _deeplab() -> nn.Module:
    return models.segmentation.deeplabv3_resnet50(weights_backbone=None)


def _embedder() -> nn.Module:
    return models.resnet50(num_classes=_EMBEDDING)


RESNETS = [Workload("ResNet-50", models.resnet50, batch) for batch in (16, 128)]
DEEPLAB = Workload("DeepLabV3 at 512x512", _deeplab, 2, 512, labels_pixels=True)
ARCFACE = Workload("ResNet-50 at 112x112, 10% of 1,000,000 faces", _embedder, 128, 112, 1_000_000)


def training(
    workload: Workload,
    norm: str,
    capture: str | None = None,
    compile_mode: str | None = None,
    sides: Sequence[int] = (),
    warm_up: int = 16,
) -> Step:
    """A step that is past its warm-up. `capture` is "step" or None."""
    group = nccl_group()
    torch.manual_seed(0)
    with torch.device("cuda"):
        core: Any = workload.make().to(memory_format=workload.layout())  # type: ignore[call-overload]
    if norm == "trainops":
        trainops.convert_sync_batchnorm(core, group, fuse=True)
    elif norm == "torch sync":
        core = convert_to_torch_sync(core, group)
    if compile_mode:
        core = torch.compile(core, mode=compile_mode, dynamic=False)
    model = DistributedDataParallel(core, broadcast_buffers=False, gradient_as_bucket_view=True)
    criterion, optimizer = _criterion_and_optimizer(workload, model, group)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run: Any = (
        trainops.capture_step(step, model, optimizer, strict=True) if capture == "step" else step
    )
    batches = itertools.cycle(
        [_batch(workload, side) for side in sides or [workload.side] * _BATCHES]
    )

    def advance() -> Tensor:
        loss = run(*next(batches))
        schedule.step()
        return loss

    for _ in range(warm_up + 3 * len(sides)):
        advance()
    return advance


def _criterion_and_optimizer(
    workload: Workload, model: nn.Module, group: dist.ProcessGroup
) -> tuple[Callable[[Any, Tensor], Tensor], torch.optim.Optimizer]:
    if not workload.identities:
        loss = _loss if workload.make_loss is None else workload.make_loss(model)
        return loss, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    head = trainops.ShardedClassifier(
        _EMBEDDING,
        workload.identities,
        margin=trainops.ArcFace(),
        sample_rate=0.1,
        sparse_grad=True,
        max_batch_size=workload.batch,
        process_group=group,
        device="cuda",
    )
    return head, trainops.SparseSGD([*model.parameters(), head.weight], 1e-3, momentum=0.9)


def _loss(output: Any, labels: Tensor) -> Tensor:
    return F.cross_entropy(output if isinstance(output, Tensor) else output["out"], labels)


def _batch(workload: Workload, side: int) -> tuple[Tensor, Tensor]:
    sides = [side] * workload.sides
    images = torch.randn(workload.batch, 3, *sides, device="cuda")
    shape = workload.batch, *(sides if workload.labels_pixels else ())
    labels = torch.randint(workload.identities or CLASSES, shape, device="cuda")
    return images.contiguous(memory_format=workload.layout()), labels
