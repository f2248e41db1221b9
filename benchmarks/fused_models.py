"""Captured real steps: what the kernels give once the host is out of the way."""

import functools
from dataclasses import replace
from typing import Any

import torch

from .jobs import alone, side_by_side
from .measure import nccl_group, wall_times
from .networks import with_pixel_loss, workloads
from .table import Table
from .workloads import Workload, training

_WARM_UP = 6


def measure(workload: Workload) -> list[dict[str, Any]]:
    torch.backends.cudnn.benchmark = True
    rows = {str(workload): workload}
    if coarse := with_pixel_loss(workload):
        rows[f"{workload}, pixel loss"] = coarse
    steps = {
        name: training(own, "trainops", "step", warm_up=_WARM_UP) for name, own in rows.items()
    }
    for name, mode in ("BatchNorm2d", None), ("compiled", "default"):
        steps[name] = training(workload, "BatchNorm2d", "step", mode, warm_up=_WARM_UP)
    torch.cuda.empty_cache()
    with alone():
        times = {name: 1e3 * time for name, time in wall_times(steps, 3, 8).items()}
    peers = {name: times[name] for name in ("BatchNorm2d", "compiled")}
    return [
        {"step": row, "trainops": times[row], **peers}
        | {f"{name} / trainops": time / times[row] for name, time in peers.items()}
        for row in rows
    ]


def run() -> list[Table]:
    nccl_group()
    both = [replace(each, is_last=is_last) for is_last in (True, False) for each in workloads()]
    found = side_by_side([functools.partial(measure, workload) for workload in both])
    return [
        Table(
            "Captured steps: wall time, milliseconds",
            "The steps of `models`, all under capture_step, with cudnn.benchmark on. Compiled is "
            "BatchNorm2d under torch.compile. Segmenters take pictures of 512 x 512 and torch's "
            'loss, but for trainops in the rows that say "pixel loss". YOLO has Ultralytics\' own '
            "loss, which waits for the GPU.",
            [row for rows in found for row in rows],
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
