"""A 1x1 convolution and its batch norm, folded and not: the figures behind the choice."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainops import convert_sync_batchnorm
from trainops.batchnorm.fusion._folding import wins

from .measure import Step, nccl_group, wall_times
from .table import Table

# Batch, inputs, outputs, the input's side, stride, what follows.
CASES = [
    (128, 64, 256, 56, 1, "add+relu"),
    (128, 128, 512, 28, 1, "add+relu"),
    (128, 256, 1024, 14, 1, "add+relu"),
    (128, 512, 2048, 7, 1, "add+relu"),
    (128, 256, 512, 56, 2, ""),
    (16, 64, 256, 56, 1, "add+relu"),
    (16, 128, 512, 28, 1, "add+relu"),
    (128, 16, 96, 112, 1, "relu6"),
    (128, 24, 144, 56, 1, "silu"),
    (128, 32, 192, 28, 1, "relu6"),
    (128, 64, 384, 14, 1, "relu6"),
    (128, 112, 672, 14, 1, "silu"),
    (128, 192, 1152, 7, 1, "silu"),
]


class Tail(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, after: str) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        self.bn, self.after = nn.BatchNorm2d(outputs), after

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        z = self.bn(self.conv(x))
        z = z + residual if "add" in self.after else z
        return getattr(F, self.after.removeprefix("add+"))(z) if self.after else z


def steps_for(
    batch: int, inputs: int, outputs: int, side: int, stride: int, after: str
) -> dict[str, Step]:
    def image(channels: int, side: int) -> Tensor:
        pixels = torch.randn(batch, side, side, channels, device="cuda", dtype=torch.bfloat16)
        return pixels.permute(0, 3, 1, 2).requires_grad_()

    plain = Tail(inputs, outputs, stride, after).cuda()
    x, residual, dy = image(inputs, side), *(image(outputs, side // stride) for _ in range(2))

    def graphed(fold: Any) -> Step:
        model = convert_sync_batchnorm(copy.deepcopy(plain), nccl_group(), fuse=True, fold=fold)

        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16):
                y = model(x, residual)
            torch.autograd.grad(y, [x, residual, *model.parameters()], dy, allow_unused=True)

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

        def replay(_: object = step) -> None:  # the graph points into the step's tensors
            graph.replay()

        return replay

    return {"folded": graphed("always"), "cuDNN and SyncBN": graphed(False)}


def run() -> list[Table]:
    table = Table(
        "Folding into a 1x1 convolution: microseconds",
        "Forward and backward in bf16, channels-last, replayed as a CUDA graph.",
    )
    for case in CASES:
        batch, inputs, outputs, side, stride, after = case
        folded, unfolded = wall_times(steps_for(*case), rounds=3, repeats=10).values()
        table.rows.append(
            {
                "input": f"{batch}x{inputs}x{side}x{side}",
                "layer": f"to {outputs}{', stride 2' * (stride > 1)} {after}".strip(),
                "folded": 1e6 * folded,
                "cuDNN and SyncBN": 1e6 * unfolded,
                "speed-up": unfolded / folded,
                "taken": "yes" if wins(batch * (side // stride) ** 2, inputs, outputs) else "no",
            }
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
