"""What the host pays to launch SyncBN's exchanges through NCCL. Peer memory needs no launch."""

import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import get_context, spawn

from trainops import SyncBN

from .table import Table

LAYERS = 53  # as in ResNet-50


def _host_seconds(model: nn.Module, x: torch.Tensor) -> float:
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(x).sum().backward()
    return time.perf_counter() - start


def _rank(rank: int, store: str, results: Any) -> None:
    # NCCL lets two ranks share a GPU only if they seem to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", TRAINOPS_EXCHANGE="nccl")
    dist.init_process_group("nccl", f"file://{store}", world_size=2, rank=rank)
    groups = {"one rank": dist.new_subgroups(1)[0], "two ranks": dist.group.WORLD}
    models = {
        name: nn.Sequential(*(SyncBN(256, process_group=group) for _ in range(LAYERS))).cuda()
        for name, group in groups.items()
    }
    x = torch.randn(2, 256, 4, 4, device="cuda")
    rounds = [{name: _host_seconds(model, x) for name, model in models.items()} for _ in range(12)]
    if rank == 0:
        results.put({name: 1e3 * statistics.median(r[name] for r in rounds[3:]) for name in models})
    torch.cuda.synchronize()
    dist.destroy_process_group()


def run() -> list[Table]:
    table = Table(
        "Launching the exchanges: host time, milliseconds",
        f"The time to issue forward and backward of {LAYERS} layers, without waiting for the GPU. "
        "A group of one launches no collective, and two ranks use NCCL. The two ranks share a "
        "GPU and talk through sockets. The difference comes on top of an eager ResNet-50 step that "
        "the host bounds.",
    )
    if os.environ.get("RANK", "0") == "0":
        results = get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            spawn(_rank, (f"{folder}/store", results), nprocs=2)
        times = results.get()
        table.rows = [times | {f"{2 * LAYERS} launches": times["two ranks"] - times["one rank"]}]
        torch.cuda.init()  # so that the result names the GPU
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
