"""Real training steps, captured and eager: wall time, the GPU's own work, and memory."""

import gc
from collections.abc import Sequence

import torch

from .measure import gpu_time, wall_times
from .table import Table
from .workloads import ARCFACE, DEEPLAB, METHOD, RESNETS, Workload, training

WORKLOADS = [*RESNETS, DEEPLAB, ARCFACE]
OURS = "trainops, capture_step"
VARIANTS = {
    OURS: ("trainops", "step"),
    "BatchNorm2d, capture_step": ("BatchNorm2d", "step"),
    "trainops, capture_module": ("trainops", "module"),
    "trainops, eager": ("trainops", None),
    "BatchNorm2d, eager": ("BatchNorm2d", None),
    "torch sync, eager": ("torch sync", None),
}


def reserved_mib(workload: Workload, capture: str | None, sides: Sequence[int]) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    training(workload, "trainops", capture, sides=sides)
    return (torch.cuda.max_memory_reserved() - before) / 2**20


def memory() -> Table:
    table = Table(
        "Memory: MiB reserved",
        "The peak from the model's creation on, warm-up included, with trainops' layers. The ten "
        "shapes have sides from 224 down to 152, in turn.",
    )
    for workload in RESNETS:
        for sides in (), range(224, 144, -8):
            eager, step, module = (
                reserved_mib(workload, c, sides) for c in (None, "step", "module")
            )
            table.rows.append(
                {
                    "step": f"{workload}{', ten shapes' * bool(sides)}",
                    "eager": eager,
                    "capture_step": step,
                    "capture_module": module,
                    "capture_step / eager": step / eager,
                }
            )
    return table


def run() -> list[Table]:
    reserved = memory()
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
    return [times, reserved]


if __name__ == "__main__":
    print(*run(), sep="\n")
