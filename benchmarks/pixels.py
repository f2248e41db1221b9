"""The pixel loss beside torch's resize and cross-entropy."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.jobs import alone, side_by_side
from benchmarks.measure import Step, extra_bytes, nccl_group, replayed, wall_times
from benchmarks.table import Table
from trainops import pixel_cross_entropy

# Logits and factor: as for Cityscapes, ADE20K and Pascal VOC, then a U-Net and a volume.
SHAPES = [
    ((2, 19, 64, 128), 8),
    ((2, 150, 128, 128), 4),
    ((4, 21, 32, 32), 16),
    ((4, 21, 512, 512), 1),
    ((2, 14, 48, 48, 48), 2),
]
IGNORED = 255


def _eager(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.float()
    if logits.shape[2:] != target.shape[1:]:
        mode = "bilinear" if logits.dim() == 4 else "trilinear"
        logits = F.interpolate(logits, target.shape[1:], mode=mode)
    return F.cross_entropy(logits, target, ignore_index=IGNORED)


def steps(shape: tuple[int, ...], factor: int) -> dict[str, Step]:
    torch.manual_seed(0)
    pictures, classes, *sides = shape
    logits = torch.randn(pictures, *sides, classes, device="cuda", dtype=torch.bfloat16)
    logits = logits.movedim(-1, 1)
    target = torch.randint(classes, (pictures, *(factor * side for side in sides)), device="cuda")
    target[torch.rand(target.shape, device="cuda") < 0.05] = IGNORED
    confusion = target.new_zeros(classes, classes)
    group = nccl_group() if nccl_group().size() > 1 else None

    def step(loss: Callable[..., Tensor], **options: object) -> Step:
        def run() -> object:
            leaf = logits.detach().requires_grad_()
            return torch.autograd.grad(loss(leaf, target, **options), leaf)

        return run

    ours = {"ignore_index": IGNORED, "process_group": group}
    return {
        "trainops": step(pixel_cross_entropy, **ours),
        "with counts": step(pixel_cross_entropy, **ours, confusion=confusion),
        "hardest quarter": step(pixel_cross_entropy, **ours, hardest=0.25),
        "eager": step(_eager),
        "compiled": step(torch.compile(_eager, dynamic=False)),
    }


def measure(shape: tuple[int, ...], factor: int) -> list[dict[str, Any]]:
    contenders, rows = steps(shape, factor), []
    name = {"Logits, factor": f"{' x '.join(map(str, shape))}, {factor}"}
    graphs = {n: replayed(step) for n, step in contenders.items()}
    with alone():
        for timed in contenders, graphs:
            micros = {n: 1e6 * t for n, t in wall_times(timed, rounds=5, repeats=10).items()}
            peers = "eager", "compiled"
            rows.append(
                name | micros | {f"{n} / trainops": micros[n] / micros["trainops"] for n in peers}
            )
    return [*rows, name | {n: extra_bytes(step) / 2**20 for n, step in contenders.items()}]


def run() -> list[Table]:
    nccl_group()
    on_gpu = Table(
        "Pixel loss: microseconds on the GPU",
        "Forward and backward on channels-last bf16 logits and random int64 labels, replayed as a "
        "CUDA graph. The peers resize and take the loss in fp32, as under autocast. The second and "
        "third columns are trainops with `confusion` and with `hardest=0.25`. One rank exchanges "
        "nothing.",
    )
    with_host = Table("Pixel loss: microseconds from Python", "Wall time of the same steps.")
    memory = Table("Pixel loss: extra MiB", "Their peak, beyond the logits and the labels.")
    for rows in side_by_side([functools.partial(measure, *case) for case in SHAPES]):
        for table, row in zip((with_host, on_gpu, memory), rows, strict=True):
            table.rows.append(row)
    return [on_gpu, with_host, memory]


if __name__ == "__main__":
    tables = run()
    if nccl_group().rank() == 0:
        print(*tables, sep="\n")
    torch.distributed.destroy_process_group()
