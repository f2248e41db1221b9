"""The ResNet-50 step under torch.compile, beside compiled plain batch norm."""

import torch

from .measure import Step, nccl_group, wall_times
from .models import RESNETS, Workload, row, training_step, variants
from .table import Table

NAMES = ("trainops", "BatchNorm2d")


def make_steps(workload: Workload) -> dict[str, Step]:
    torch.compiler.reset()
    modules = variants(workload, nccl_group())
    return {
        name: training_step(
            workload, torch.compile(modules[name], fullgraph=True, dynamic=False), modules[name]
        )
        for name in NAMES
    }


def run() -> list[Table]:
    table = Table(
        "Training step under torch.compile: wall time, milliseconds",
        "The same steps with torch.compile(model, fullgraph=True) in its default mode.",
    )
    table.rows = [row(str(workload), wall_times(make_steps(workload))) for workload in RESNETS]
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
