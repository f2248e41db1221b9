"""What an exchange costs, as far as one GPU can tell."""

import os
from collections.abc import Callable
from typing import Any

import torch

from trainops.batchnorm.paths._native import native_op
from trainops.batchnorm.stages._activations import RELU
from trainops.runtime import _extension

from .jobs import alone
from .measure import gpu_time, wall_times
from .scale import RANKS, resnet50_widths
from .table import Table

LAYERS = 100


def _layers(handle: int, x: torch.Tensor) -> None:
    operands = None, None, None, None, 1e-5, *RELU, None
    for _ in range(LAYERS):
        _, moments = native_op("forward")(x, None, *operands, handle)
        native_op("backward")(x, x, None, moments, None, [], *operands, handle, True)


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


def merges() -> Table:
    widths = resnet50_widths()
    seconds = {(c, n): merge_seconds(c, n) for c in set(widths) for n in (1, *RANKS)}
    added = {n: sum(seconds[c, n] - seconds[c, 1] for c in widths) for n in RANKS}
    return Table(
        "Merging the moments that NCCL gathers: milliseconds added to ResNet-50's step",
        "The GPU time of each layer's transform stage with that many ranks' moments, less that "
        "with one rank's.",
        [{"ranks": str(ranks), "added": 1e3 * time} for ranks, time in added.items()],
    )


def run() -> list[Table]:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams share queues, and so take turns
    if not (torch.cuda.is_available() and _extension.available("batchnorm")):
        raise SystemExit("This benchmark needs a CUDA GPU and the kernels.")
    with alone():
        return [exchanges(), merges()]


if __name__ == "__main__":
    print(*run(), sep="\n")
