"""Real training steps, captured and eager: wall time, and the GPU's own work."""

import gc

from .measure import gpu_time, wall_times
from .table import Table
from .workloads import ARCFACE, DEEPLAB, METHOD, RESNETS, training

WORKLOADS = [*RESNETS, DEEPLAB, ARCFACE]
OURS = "trainops, capture_step"
VARIANTS = {
    OURS: ("trainops", "step"),
    "BatchNorm2d, capture_step": ("BatchNorm2d", "step"),
    "trainops, capture_module": ("trainops", "module"),
    "trainops, eager": ("trainops", None),
    "trainops, eager, fold=False": ("unfolded", None),
    "trainops, eager, fuse=False": ("unfused", None),
    "BatchNorm2d, eager": ("BatchNorm2d", None),
    "torch sync, eager": ("torch sync", None),
}


def run() -> list[Table]:
    times = Table(
        "A real step: wall time, milliseconds",
        f'{METHOD} "GPU work" is the sum of the kernels and copies of trainops\' eager step. '
        "The eager figures leave out the launches of the exchanges: see `launches`.",
    )
    eager = []
    for workload in WORKLOADS:
        steps = {name: training(workload, *options) for name, options in VARIANTS.items()}
        seconds = wall_times(steps, rounds=3, repeats=10)
        times.rows.append({"step": str(workload), **{k: 1e3 * v for k, v in seconds.items()}})
        eager.append(steps["trainops, eager"])
        del steps
        gc.collect()
    for row, step in zip(times.rows, eager, strict=True):
        row["GPU work"] = work = 1e3 * gpu_time(step)
        row["capture_step / GPU work"] = float(row[OURS] or 0) / work
    return [times]


if __name__ == "__main__":
    print(*run(), sep="\n")
