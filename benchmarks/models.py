"""Whole training steps with one line changed: eager, and under CUDA graphs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models

from trainops import convert_sync_batchnorm

from .measure import Step, nccl_group, wall_times
from .peers import convert_to_torch_sync
from .table import Table


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], nn.Module]
    batch: int
    side: int = 224

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch}"


def _deeplab() -> nn.Module:
    return models.segmentation.deeplabv3_resnet50(weights_backbone=None)


RESNETS = [Workload("ResNet-50", models.resnet50, batch) for batch in (128, 16)]
WORKLOADS = [
    *RESNETS,
    Workload("EfficientNet-B0", models.efficientnet_b0, 128),
    Workload("DeepLabV3 at 512x512", _deeplab, 2, 512),
]
METHOD = (
    "Forward and backward of torchvision's models, bf16 autocast, channels-last, without DDP or an "
    "optimiser. Medians of rounds in which the variants take turns. "
    '"trainops" is convert_sync_batchnorm(model, group, fuse=True); BatchNorm2d does not '
    "synchronise."
)


def variants(workload: Workload, group: dist.ProcessGroup) -> dict[str, nn.Module]:
    with torch.device("cuda"):
        plain = workload.make().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return {
        "trainops": convert_sync_batchnorm(copy.deepcopy(plain), group, fuse=True),
        "BatchNorm2d": plain,
        "torch sync": convert_to_torch_sync(copy.deepcopy(plain), group),
    }


def training_step(workload: Workload, model: Callable[..., object], module: nn.Module) -> Step:
    x = torch.randn(workload.batch, 3, workload.side, workload.side, device="cuda")
    x = x.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(21, (workload.batch,), device="cuda")
    parameters = list(module.parameters())

    def step() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast("cuda", torch.bfloat16):
            output = model(x)
            logits = output["out"].mean((2, 3)) if isinstance(output, dict) else output
            assert isinstance(logits, Tensor)
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        return loss.detach()

    return step


def graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def row(label: str, seconds: dict[str, float]) -> dict[str, str | float | None]:
    ours = seconds["trainops"]
    return {
        "step": label,
        **{name: 1e3 * time for name, time in seconds.items()},
        **{f"speed-up on {k}": time / ours for k, time in seconds.items() if k != "trainops"},
    }


def run() -> list[Table]:
    group = nccl_group()
    eager = Table("Training step, eager: wall time, milliseconds", METHOD)
    graphs = Table(
        "Training step under CUDA graphs: wall time, milliseconds",
        "The same steps, captured and replayed, so that the host's speed does not count.",
    )
    for workload in WORKLOADS:
        steps = {k: training_step(workload, m, m) for k, m in variants(workload, group).items()}
        eager.rows.append(row(str(workload), wall_times(steps, rounds=7, repeats=10)))
        replays = {name: graphed(step) for name, step in steps.items()}
        graphs.rows.append(row(str(workload), wall_times(replays, rounds=3)))
    return [eager, graphs]


if __name__ == "__main__":
    print(*run(), sep="\n")
