"""Captured real steps: what the kernels give once the host is out of the way."""

import functools
import gc
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from .jobs import alone, side_by_side
from .measure import nccl_group, paced_gpu_time, wall_times
from .table import Table
from .workloads import RESNETS, Workload, training

VARIANTS = {
    "trainops": ("trainops", "step"),
    "BatchNorm2d": ("BatchNorm2d", "step"),
}


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    with torch.device("cpu"):  # it finds its strides with a forward there
        return DetectionModel("yolo11n.yaml", verbose=False).cuda()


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


def workloads() -> list[Workload]:
    makers: dict[str, Callable[[], nn.Module]] = {
        "MobileNetV2": models.mobilenet_v2,
        "EfficientNet-B0": models.efficientnet_b0,
        "MobileNetV3-Large": models.mobilenet_v3_large,
    }
    found = [*RESNETS[::-1], *(Workload(name, make, 128) for name, make in makers.items())]
    found.append(Workload("DenseNet-121", models.densenet121, 32))
    if importlib.util.find_spec("ultralytics"):
        found.append(Workload("YOLO11n at 640x640", _yolo, 32, 640, make_loss=_yolo_loss))
    return found


def peaks_mib(workload: Workload) -> dict[str, float]:
    """A dropped model's buckets are freed at the next collective, and would hide as much."""
    peaks, kept = {}, []
    for norm in "trainops", "BatchNorm2d":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kept.append(training(workload, norm, warm_up=3))
        peaks[f"MiB, {norm}"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return peaks


def measure(workload: Workload) -> dict[str, Any]:
    peaks = peaks_mib(workload)
    torch.cuda.empty_cache()
    steps = {name: training(workload, *options) for name, options in VARIANTS.items()}
    with alone():
        seconds = wall_times(steps, rounds=3, repeats=10)
        own = paced_gpu_time(steps["trainops"], rounds=3)
    return {
        "step": str(workload),
        **{name: 1e3 * time for name, time in seconds.items()},
        "speed-up on BatchNorm2d": seconds["BatchNorm2d"] / seconds["trainops"],
        "trainops' GPU time": 1e3 * own,
        **peaks,
    }


def run() -> list[Table]:
    nccl_group()
    return [
        Table(
            "Captured steps: wall time, milliseconds, and peak MiB",
            "The steps of `models`, all under capture_step. YOLO has Ultralytics' own loss, which "
            "waits for the GPU. Memory is the most that an eager step allocates, with weights and "
            "optimiser.",
            side_by_side([functools.partial(measure, workload) for workload in workloads()]),
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
