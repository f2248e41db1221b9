"""The memory that captured steps reserve, beside the eager step's."""

import gc
from collections.abc import Sequence

import torch

from .table import Table
from .workloads import RESNETS, Workload, training


def reserved_mib(workload: Workload, capture: str | None, sides: Sequence[int]) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    training(workload, "trainops", capture, sides=sides)
    return (torch.cuda.max_memory_reserved() - before) / 2**20


def run() -> list[Table]:
    table = Table(
        "Memory: MiB reserved",
        "The steps of `models`. The peak from the model's creation on, warm-up included. The "
        "40 shapes have sides from 146 up to 224, in turn.",
    )
    for workload in RESNETS:
        for sides in (), range(146, 226, 2):
            eager, step, module = (
                reserved_mib(workload, c, sides) for c in (None, "step", "module")
            )
            table.rows.append(
                {
                    "step": f"{workload}{', 40 shapes' * bool(sides)}",
                    "eager": eager,
                    "capture_step": step,
                    "capture_module": module,
                    "capture_step / eager": step / eager,
                }
            )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
