"""The captured ResNet-50 step beside what torch offers in one line."""

import torch

from .measure import wall_times
from .table import Table
from .workloads import RESNETS, training

OURS = "trainops, capture_step"
PEERS = {"eager": None, "compiled": "default", "reduce-overhead": "reduce-overhead"}


def run() -> list[Table]:
    table = Table(
        "A real step against torch.compile: wall time, milliseconds",
        "The steps of `models`. The peers are unsynchronised BatchNorm2d under DDP: eager, and "
        "with torch.compile(model) in two modes.",
    )
    for workload in RESNETS:
        torch.compiler.reset()
        steps = {OURS: training(workload, "trainops", "step")}
        steps |= {k: training(workload, "BatchNorm2d", None, mode) for k, mode in PEERS.items()}
        seconds = wall_times(steps, rounds=3, repeats=10)
        table.rows.append(
            {
                "step": str(workload),
                **{name: 1e3 * time for name, time in seconds.items()},
                "speed-up on the best": min(seconds[name] for name in PEERS) / seconds[OURS],
            }
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
