"""Captured real steps: what the kernels give once the host is out of the way."""

import gc
import importlib.util
from collections.abc import Callable

import torch
from torch import nn
from torchvision import models

from .measure import wall_times
from .table import Table
from .workloads import RESNETS, Workload, training


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    with torch.device("cpu"):  # it finds its strides with a forward there
        return DetectionModel("yolo11n.yaml", verbose=False).cuda()


def workloads() -> list[Workload]:
    makers: dict[str, Callable[[], nn.Module]] = {
        "MobileNetV2": models.mobilenet_v2,
        "EfficientNet-B0": models.efficientnet_b0,
        "MobileNetV3-Large": models.mobilenet_v3_large,
    }
    found = [*RESNETS[::-1], *(Workload(name, make, 128) for name, make in makers.items())]
    if importlib.util.find_spec("ultralytics"):
        found.append(Workload("YOLO11n at 640x640", _yolo, 32, 640))
    return found


def peak_mib(workload: Workload, norm: str) -> float:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    training(workload, norm, warm_up=3)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def run() -> list[Table]:
    table = Table(
        "Captured steps: wall time, milliseconds, and peak MiB",
        "The steps of `models`, all under capture_step. Compiled is torch.compile of the plain "
        "model. Memory is the most that an eager step allocates, with weights and optimiser.",
    )
    for workload in workloads():
        torch.compiler.reset()
        ours, plain = peak_mib(workload, "trainops"), peak_mib(workload, "BatchNorm2d")
        steps = {norm: training(workload, norm, "step") for norm in ("trainops", "BatchNorm2d")}
        steps["compiled"] = training(workload, "BatchNorm2d", "step", "default")
        seconds = wall_times(steps, rounds=3, repeats=10)
        table.rows.append(
            {
                "step": str(workload),
                **{name: 1e3 * time for name, time in seconds.items()},
                "speed-up on BatchNorm2d": seconds["BatchNorm2d"] / seconds["trainops"],
                "speed-up on compiled": seconds["compiled"] / seconds["trainops"],
                "MiB, trainops": ours,
                "MiB, BatchNorm2d": plain,
            }
        )
        del steps
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
