"""The memory that captured steps reserve, beside the eager step's."""

import functools
import gc
import itertools
from collections.abc import Sequence

import torch

from .jobs import side_by_side
from .measure import nccl_group
from .table import Table
from .workloads import RESNETS, Workload, training

_WAYS = {None: "eager", "step": "capture_step"}


def reserved_mib(workload: Workload, capture: str | None, sides: Sequence[int]) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    training(workload, "trainops", capture, sides=sides)
    return (torch.cuda.max_memory_reserved() - before) / 2**20


def run() -> list[Table]:
    nccl_group()
    table = Table(
        "Memory: MiB reserved",
        "The steps of `models`. The peak from the model's creation on, warm-up included. The "
        "40 shapes have sides from 146 up to 224, in turn.",
    )
    cases = list(itertools.product(RESNETS, [(), range(146, 226, 2)]))
    jobs = [functools.partial(reserved_mib, w, way, sides) for w, sides in cases for way in _WAYS]
    found = iter(side_by_side(jobs))
    for workload, sides in cases:
        row = {name: next(found) for name in _WAYS.values()}
        ratio = row["capture_step"] / row["eager"]
        step = f"{workload}{', 40 shapes' * bool(sides)}"
        table.rows.append({"step": step, **row, "capture_step / eager": ratio})
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
