"""Captured real steps of many networks, beside BatchNorm2d with and without torch.compile.

Compiling one takes minutes. TRAINOPS_UNCOMPILED="DenseNet;YOLO" leaves that peer out for some.
"""

import functools
import gc
import os
import traceback
from dataclasses import replace
from typing import Any

import torch

from .jobs import alone, side_by_side
from .measure import nccl_group, paced_gpu_time, steady_times
from .networks import with_pixel_loss, workloads
from .table import Table
from .workloads import Workload, training

PEERS = {"BatchNorm2d": None, "compiled": "default"}
_UNCOMPILED = tuple(filter(None, os.environ.get("TRAINOPS_UNCOMPILED", "").split(";")))


def _rows_of(workload: Workload) -> dict[str, Workload]:
    title, coarse = str(workload), with_pixel_loss(workload)
    return {title: workload} | ({f"{title}, pixel loss": coarse} if coarse else {})


def measure(workload: Workload) -> list[list[dict[str, Any]]]:
    torch.backends.cudnn.benchmark = True
    rows = _rows_of(workload)
    ways: Any = {name: (own, "trainops", None) for name, own in rows.items()}
    ways |= {name: (workload, "BatchNorm2d", mode) for name, mode in PEERS.items()}
    if str(workload).startswith(_UNCOMPILED):
        del ways["compiled"]
    steps = {}
    for name, (work, norm, mode) in ways.items():  # unrecorded, so the other jobs have the memory
        steps[name] = training(work, norm, "step", mode, warm_up=2)
        torch.cuda.empty_cache()
    with alone():
        times = {name: 1e3 * time for name, time in steady_times(steps, repeats=8).items()}
        own = {name: 1e3 * paced_gpu_time(step, rounds=3) for name, step in steps.items()}
        steps.clear()
        gc.collect()
        torch.cuda.empty_cache()
    return [[_row(name, each) for name in rows] for each in (times, own)]


def _unless_it_fails(workload: Workload) -> list[list[dict[str, Any]]]:
    """Jobs that share a GPU may run out of its memory. One such row must not cost all others."""
    try:
        return measure(workload)
    except Exception:
        traceback.print_exc()
        return [[{"step": name} for name in _rows_of(workload)]] * 2


def _row(name: str, times: dict[str, float]) -> dict[str, Any]:
    peers = {peer: times[peer] for peer in PEERS if peer in times}
    ratios = {f"{peer} / trainops": time / times[name] for peer, time in peers.items()}
    return {"step": name, "trainops": times[name], **peers, **ratios}


def run() -> list[Table]:
    nccl_group()
    both = [replace(w, is_last=is_last) for is_last in (True, False) for w in workloads()]
    found = side_by_side([functools.partial(_unless_it_fails, workload) for workload in both])
    return [
        Table(
            "Captured steps: wall time, milliseconds",
            "The steps of `models`, all under capture_step, with cudnn.benchmark on. Compiled is "
            "BatchNorm2d under torch.compile. Segmenters take pictures of 512 x 512 and torch's "
            'loss, but for trainops in the rows that say "pixel loss". YOLO has Ultralytics\' own '
            "loss, which waits for the GPU.",
            [row for rows, _ in found for row in rows],
        ),
        Table(
            "The same steps when the host is ahead of the GPU: milliseconds",
            "A step that took longer above is bound by the host.",
            [row for _, rows in found for row in rows],
        ),
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
