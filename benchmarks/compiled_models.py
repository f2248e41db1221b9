"""The captured ResNet-50 step beside what torch offers in one line."""

import functools

import torch

from .jobs import alone, side_by_side
from .measure import nccl_group, wall_times
from .table import Table
from .workloads import RESNETS, Workload, training

VARIANTS = {
    "trainops, captured": ("trainops", "step", None),
    "trainops, compiled and captured": ("trainops", "step", "default"),
    "BatchNorm2d, compiled and captured": ("BatchNorm2d", "step", "default"),
    "BatchNorm2d, reduce-overhead": ("BatchNorm2d", None, "reduce-overhead"),
}


def milliseconds(workload: Workload, variant: str) -> float:
    torch.compiler.reset()
    step = training(workload, *VARIANTS[variant])
    with alone():
        return 1e3 * wall_times({variant: step}, rounds=3, repeats=10)[variant]


def run() -> list[Table]:
    nccl_group()
    jobs = [functools.partial(milliseconds, w, variant) for w in RESNETS for variant in VARIANTS]
    found = iter(side_by_side(jobs))
    return [
        Table(
            "A real step against torch.compile: wall time, milliseconds",
            "The steps of `models`, one after the other. Compiled is torch.compile(model) in its "
            "default mode, and reduce-overhead its mode with CUDA graphs of its own.",
            [{"step": str(w), **{variant: next(found) for variant in VARIANTS}} for w in RESNETS],
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
