"""The sharded loss beside its peers. Under torchrun, every rank holds logits of the given size."""

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Step, copy_rate, extra_bytes, nccl_group, wall_times
from benchmarks.table import Table
from trainops import sharded_cross_entropy

# The last has rows that are not aligned to 16 bytes.
SHAPES = [(8192, 32_768), (4096, 131_072), (512, 1_000_000), (8192, 50_257)]


def _eager(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def steps(rows: int, classes: int) -> dict[str, Step]:
    group = nccl_group()
    total = classes * group.size()
    torch.manual_seed(0)
    target = torch.randint(total, (rows,), device="cuda")
    local_target = target % classes

    def step(loss: Callable[[Tensor], Tensor]) -> Step:
        logits = torch.randn(rows, classes, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        return lambda: torch.autograd.grad(loss(logits), logits)

    compiled = torch.compile(_eager, dynamic=False)
    found = {
        "trainops": step(lambda x: sharded_cross_entropy(x, target, total, process_group=group)),
        "trainops, in place": step(
            lambda x: sharded_cross_entropy(
                x, target, total, process_group=group, inplace_backward=True
            )
        ),
        "eager": step(lambda x: _eager(x, local_target)),
        "compiled": step(lambda x: compiled(x, local_target)),
    }
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger = LigerCrossEntropyLoss()
        found["Liger"] = step(lambda x: liger(x, local_target))
    return found


def run() -> list[Table]:
    times = Table(
        "Cross-entropy: microseconds",
        "Wall time of forward and backward on bf16 logits. trainops exchanges through an explicit "
        f"NCCL group of {nccl_group().size()}; the peers exchange nothing, and eager and compiled "
        "PyTorch compute in fp32. The floor is three passes over the logits at the copy rate.",
    )
    memory = Table("Cross-entropy: extra MiB", "The peak of the same steps, beyond the logits.")
    for rows, classes in SHAPES:
        contenders = steps(rows, classes)
        shape = {"Rows x classes": f"{rows} x {classes:,}"}
        micros = {name: 1e6 * t for name, t in wall_times(contenders, rounds=5, repeats=20).items()}
        floor = 1e6 * 3 * rows * classes * torch.bfloat16.itemsize / copy_rate()
        ratios = {
            "trainops / floor": micros["trainops"] / floor,
            "eager / trainops": micros["eager"] / micros["trainops"],
        }
        times.rows.append({**shape, "Floor": floor, **micros, **ratios})
        memory.rows.append({**shape, **{n: extra_bytes(s) / 2**20 for n, s in contenders.items()}})
    return [times, memory]


if __name__ == "__main__":
    tables = run()
    if nccl_group().rank() == 0:
        print(*tables, sep="\n")
    torch.distributed.destroy_process_group()
