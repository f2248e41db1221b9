"""The TensorRT plugins' `enqueue` beside a copy of the same tensor and beside eager PyTorch."""

import torch
import torch.nn.functional as F

from benchmarks.measure import Step, nccl_group, wall_times
from benchmarks.table import Table
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins._batch_norm import RELU, BatchNorm

INPUTS = [
    ((128, 256, 56, 56), torch.float32),
    ((128, 256, 56, 56), torch.float16),
    ((128, 256, 56, 56), torch.bfloat16),
    ((1024, 2048, 7, 7), torch.float16),
    ((1, 64, 1024, 2048), torch.float16),
    ((3, 64, 1024, 1024), torch.float16),
    ((512, 3, 299, 299), torch.float16),
    ((131072, 1024), torch.float16),
    ((1, 64, 56, 56), torch.float16),  # so small that it shows the cost of Python
]
CALLS = 10


def captured(step: Step) -> Step:
    """CALLS calls as one CUDA graph, as an engine is served: the host then plays no part."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            step()
    return graph.replay


def measure(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, str | float | None]:
    x = torch.randn(shape, device="cuda", dtype=dtype)
    weight, bias, mean, variance = torch.rand(4, shape[1], device="cuda") + 0.5
    enqueue, _ = StandalonePlugin(BatchNorm(activation=RELU)).bind(x, weight, bias, mean, variance)
    target = torch.empty_like(x)
    steps: dict[str, Step] = {
        "copy": lambda: target.copy_(x),
        "plugin": enqueue,
        "torch": lambda: F.batch_norm(x, mean, variance, weight, bias).relu_(),
    }
    eager = wall_times(steps, rounds=5, repeats=50)
    graphs = wall_times({"plugin": captured(enqueue)})
    return {
        "Input": f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}",
        "Copy": eager["copy"] * 1e6,
        "Plugin": eager["plugin"] * 1e6,
        "Plugin / copy": eager["plugin"] / eager["copy"],
        "Plugin in a CUDA graph": graphs["plugin"] / CALLS * 1e6,
        "Eager PyTorch": eager["torch"] * 1e6,
    }


def run() -> list[Table]:
    nccl_group()  # picks this rank's GPU
    method = (
        "Batch norm + ReLU through the plugin's `enqueue`, with no engine around it. Median wall "
        "time of a call among 50 in a row, with the events that tie it to the caller's stream. "
        "The copy is `Tensor.copy_` of the same tensor."
    )
    rows = [measure(shape, dtype) for shape, dtype in INPUTS]
    return [Table("TensorRT batch-norm plugin: microseconds", method, rows)]


if __name__ == "__main__":
    print(*run(), sep="\n")
