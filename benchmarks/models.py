"""Real training steps, captured and eager: wall time, and the GPU's own work."""

import functools
import gc
from typing import Any

import torch

from .jobs import alone, side_by_side
from .measure import nccl_group, paced_gpu_time, steady_times
from .table import Table
from .workloads import ARCFACE, DEEPLAB, METHOD, RESNETS, Workload, training

WORKLOADS = [*RESNETS, DEEPLAB, ARCFACE]
OURS, PLAIN = "trainops, capture_step", "BatchNorm2d, capture_step"
VARIANTS = {
    OURS: ("trainops", "step"),
    PLAIN: ("BatchNorm2d", "step"),
    "trainops, eager": ("trainops", None),
    "BatchNorm2d, eager": ("BatchNorm2d", None),
    "torch sync, eager": ("torch sync", None),
}


def measure(workload: Workload) -> dict[str, Any]:
    gc.collect()
    steps = {name: training(workload, *options) for name, options in VARIANTS.items()}
    torch.cuda.empty_cache()
    with alone():
        times = {k: 1e3 * v for k, v in steady_times(steps, rounds=5).items()}
        own, plain = (1e3 * paced_gpu_time(steps[name], rounds=3) for name in (OURS, PLAIN))
    return {
        "step": str(workload),
        **times,
        "GPU time": own,
        "capture_step / GPU time": times[OURS] / own,
        "BatchNorm2d's GPU time": plain,
    }


def run() -> list[Table]:
    nccl_group()
    return [
        Table(
            "A real step: wall time, milliseconds",
            f'{METHOD} "GPU time" is that of the captured step when the host is ahead of the GPU. '
            "A group of one makes no exchange: see `scale` and `launches`.",
            side_by_side([functools.partial(measure, workload) for workload in WORKLOADS]),
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
