"""Batch norm + ReLU, forward and backward, beside torch's layers and the memory floor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainops import SyncBN

from .jobs import alone, side_by_side
from .measure import Step, copy_rate, gpu_times, nccl_group
from .peers import AlwaysSyncBatchNorm
from .table import Table

INPUTS = [
    ((128, 64, 112, 112), torch.bfloat16, "NHWC"),
    ((128, 256, 56, 56), torch.bfloat16, "NHWC"),
    ((128, 256, 56, 56), torch.float16, "NHWC"),
    ((128, 256, 56, 56), torch.bfloat16, "NCHW"),
    ((128, 512, 28, 28), torch.bfloat16, "NHWC"),
    ((128, 256, 14, 14), torch.bfloat16, "NHWC"),
    ((128, 2048, 7, 7), torch.bfloat16, "NHWC"),
    ((128, 2048, 7, 7), torch.bfloat16, "NCHW"),
    ((2, 256, 64, 128), torch.bfloat16, "NHWC"),
    ((16, 256, 14, 14), torch.bfloat16, "NHWC"),
    ((32, 3, 200, 200), torch.float32, "NCHW"),
]
PASSES = 8  # forward reads x twice and writes y; backward reads x and dy twice and writes dx
_SHORT = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def make_steps(
    shape: tuple[int, ...], dtype: torch.dtype, layout: str, group: dist.ProcessGroup
) -> dict[str, Step]:
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    x, dy = (torch.randn(shape, device="cuda").to(dtype, memory_format=memory_format) for _ in "xy")
    x.requires_grad_()

    def step(model: nn.Module, call: Callable[[Tensor], Tensor] | None = None) -> Step:
        inputs = [x, *model.cuda().parameters()]
        return lambda: torch.autograd.grad((call or model)(x), inputs, dy)

    def with_relu(layer: nn.Module) -> nn.Module:
        return nn.Sequential(layer, nn.ReLU(inplace=True))

    torch.compiler.reset()
    plain = with_relu(nn.BatchNorm2d(shape[1]))
    return {
        "trainops": step(SyncBN(shape[1], process_group=group, activation="relu")),
        "torch sync": step(with_relu(AlwaysSyncBatchNorm(shape[1], process_group=group))),
        "BatchNorm2d": step(plain),
        "compiled": step(plain, torch.compile(plain, dynamic=False)),
    }


def measure(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> dict[str, Any]:
    steps = make_steps(shape, dtype, layout, nccl_group())
    for step in steps.values():
        step()
    with alone():
        kernels, rate = {name: gpu_times(step) for name, step in steps.items()}, copy_rate()
    times = {k: 1e6 * sum(time for time, _ in v.values()) for k, v in kernels.items()}
    floor = 1e6 * PASSES * torch.Size(shape).numel() * dtype.itemsize / rate
    launches = [sum(n for _, n in kernels[k].values()) for k in ("trainops", "torch sync")]
    return {
        "input": f"{'x'.join(map(str, shape))} {_SHORT[dtype]} {layout}",
        "floor": floor,
        **times,
        "trainops / floor": times["trainops"] / floor,
        "launches, trainops / torch sync": f"{launches[0]:.0f} / {launches[1]:.0f}",
    }


def run() -> list[Table]:
    nccl_group()
    return [
        Table(
            "Batch norm + ReLU: GPU time, microseconds",
            f"Forward and backward, summed over kernels. The floor is {PASSES} passes over the "
            'tensor at the copy rate; inputs that fit in L2 can beat it. "torch sync" is the '
            "multi-rank path of nn.SyncBatchNorm. BatchNorm2d, eager and compiled, does not "
            "synchronise.",
            side_by_side([functools.partial(measure, *each) for each in INPUTS]),
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
