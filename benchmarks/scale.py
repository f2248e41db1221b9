"""What an exchange through peer memory costs on one GPU, and an estimate for many GPUs."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchvision.models import resnet50

from trainops.batchnorm.paths._native import native_op
from trainops.batchnorm.stages._activations import RELU
from trainops.runtime import _extension

from .jobs import alone
from .measure import gpu_time, wall_times
from .table import Table

RANKS, NODE, LAYERS = (8, 64, 512), 8, 100
# Published, in seconds: see the estimate's method.
PEER_MEMORY, NCCL_IN_A_NODE, BETWEEN_NODES = 6e-6, 17e-6, 5e-6
NETWORK_BYTES_A_SECOND = 50e9


def _layers(handle: int, x: torch.Tensor) -> None:
    operands = None, None, None, None, 1e-5, *RELU, None
    for _ in range(LAYERS):
        _, moments = native_op("forward")(x, None, *operands, handle)
        native_op("backward")(x, x, None, moments, [], *operands, handle, True)


def _on_streams(handles: list[int], x: torch.Tensor) -> Callable[[], None]:
    graphs = [(torch.cuda.CUDAGraph(), torch.cuda.Stream()) for _ in handles]
    for handle, (graph, stream) in zip(handles, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            _layers(handle, x)

    def replay() -> None:
        for graph, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()

    return replay


def exchanges() -> Table:
    table = Table(
        "An exchange through peer memory: microseconds",
        f"The ranks are streams of one process on one GPU, so no link is crossed. Each replays "
        f"{LAYERS} layers on 2 x 128 x 8 x 8, channels-last, forward and backward. The figures are "
        "for one pass, without and with its exchange. A pass is one kernel, or in fp32 two.",
    )
    for name, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        x = torch.randn(2, 8, 8, 128, device="cuda").to(dtype).movedim(3, 1)
        for size in 2, 4, 8:
            ways = {"alone": [0] * size, "exchanging": native_op("open_between_streams")(size)}
            steps = {way: _on_streams(handles, x) for way, handles in ways.items()}
            times: Any = {
                way: 1e6 * t / (2 * LAYERS) for way, t in wall_times(steps, 5, 10).items()
            }
            added = times["exchanging"] - times["alone"]
            table.rows.append({"ranks": f"{size}, {name}", **times, "added": added})
    return table


def merge_seconds(channels: int, ranks: int) -> float:
    """The GPU time of the transform stage with the moments of `ranks` ranks."""
    kernels = torch.ops._trainops_batchnorm
    x = torch.randn(16, 14, 14, channels, device="cuda", dtype=torch.bfloat16).movedim(3, 1)
    rows = kernels.collect_moments(x, None).repeat(ranks, 1)
    return gpu_time(lambda: kernels.transform(x, None, None, rows, None, None, 1e-5, *RELU))


def estimate() -> Table:
    with torch.device("meta"):
        widths = [m.num_features for m in resnet50().modules() if isinstance(m, nn.BatchNorm2d)]
    seconds = {(c, n): merge_seconds(c, n) for c in set(widths) for n in (1, *RANKS)}
    count, own_bytes = 2 * len(widths), sum(8 * (1 + 2 * channels) for channels in widths)
    table = Table(
        "ResNet-50 on many GPUs: an estimate of the milliseconds that its exchanges add to a step",
        f"A step makes {count}. **Only the merge of NCCL's rows is measured.** On {NODE} GPUs with "
        "NVLink, a small all-reduce is reported to take 17 to 23 us in NCCL, and 6 us in one "
        "kernel over peer memory (github.com/sgl-project/sglang/issues/22734 and "
        "github.com/vllm-project/vllm/pull/8558). The estimate takes 17 and 6. For each doubling "
        "of the machines it adds two hops of 5 us, as NCCL's own model of a tree does "
        "(src/graph/tuning.cc), and the other machines' rows come at 400 Gb/s. Peer memory serves "
        'one machine, so beyond that it needs `group_size="node"`. Waiting for the slowest rank '
        "comes on top.",
    )
    for ranks in RANKS:
        latency = count * (NCCL_IN_A_NODE + 2 * BETWEEN_NODES * math.log2(ranks / NODE))
        transfer = own_bytes * (ranks - NODE) / NETWORK_BYTES_A_SECOND
        merge = sum(seconds[c, ranks] - seconds[c, 1] for c in widths)
        table.rows.append(
            {
                "GPUs": str(ranks),
                "peer memory": 1e3 * count * PEER_MEMORY,
                "NCCL over all": 1e3 * (latency + transfer + merge),
                "its latency": 1e3 * latency,
                "its transfer": 1e3 * transfer,
                "its merge": 1e3 * merge,
            }
        )
    return table


def run() -> list[Table]:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams share queues, and so take turns
    if not (torch.cuda.is_available() and _extension.available("batchnorm")):
        raise SystemExit("This benchmark needs a CUDA GPU and the kernels.")
    with alone():
        return [exchanges(), estimate()]


if __name__ == "__main__":
    print(*run(), sep="\n")
