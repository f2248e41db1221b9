"""What SyncBN exchanges, what merging many ranks costs, and an estimate for many GPUs."""

import math

import torch
from torch import nn
from torchvision.models import resnet50

from trainops.batchnorm.stages._activations import RELU
from trainops.runtime import _extension

from .measure import gpu_time, nccl_group
from .table import Table

RANKS = (8, 64, 512)
# Assumed, not measured: seconds for each doubling of the ranks, and bytes a second into one GPU.
WITHIN_A_NODE, BETWEEN_NODES = (4e-6, 200e9), (8e-6, 40e9)


def row_bytes(channels: int) -> int:
    return 8 * (1 + 2 * channels)


def merge_seconds(channels: int, ranks: int) -> float:
    """The GPU time of the transform stage with the moments of `ranks` ranks."""
    assert _extension.available("batchnorm")
    kernels = torch.ops._trainops_batchnorm
    x = torch.randn(16, 14, 14, channels, device="cuda", dtype=torch.bfloat16).movedim(3, 1)
    rows = kernels.collect_moments(x, None).repeat(ranks, 1)
    return gpu_time(lambda: kernels.transform(x, None, None, rows, None, None, 1e-5, *RELU))


def run() -> list[Table]:
    nccl_group()
    with torch.device("meta"):
        widths = [m.num_features for m in resnet50().modules() if isinstance(m, nn.BatchNorm2d)]
    seconds = {(c, n): merge_seconds(c, n) for c in set(widths) for n in (1, *RANKS)}
    merging = Table(
        "Merging the ranks' statistics: GPU time, microseconds",
        "The transform stage on 16 x channels x 14 x 14 bf16, given that many ranks' moments.",
        [
            {"channels": str(c), **{f"{n} rank(s)": 1e6 * seconds[c, n] for n in (1, *RANKS)}}
            for c in (64, 512, 2048)
        ],
    )
    own = sum(map(row_bytes, widths))
    estimate = Table(
        "ResNet-50 on many GPUs: an estimate of the milliseconds added to a step",
        f"{len(widths)} layers make {2 * len(widths)} collectives a step. Each rank gives "
        f"{own / 1e3:.0f} kB to the all-gathers and as much to the all-reduces. **Only the merge "
        "is measured.** A collective is modelled as log2(GPUs) hops plus its bytes over the link: "
        f"{WITHIN_A_NODE[0] * 1e6:.0f} us a hop and {WITHIN_A_NODE[1] / 1e9:.0f} GB/s up to 8 "
        f"GPUs, {BETWEEN_NODES[0] * 1e6:.0f} us and {BETWEEN_NODES[1] / 1e9:.0f} GB/s beyond. "
        "Waiting for the slowest rank comes on top.",
    )
    for ranks in RANKS:
        hop, rate = WITHIN_A_NODE if ranks <= 8 else BETWEEN_NODES
        received = own * (ranks - 1) * (1 + 2 / ranks)  # an all-gather and an all-reduce
        parts = {
            "latency": 2e3 * len(widths) * hop * math.log2(ranks),
            "transfer": 1e3 * received / rate,
            "merge": 1e3 * sum(seconds[c, ranks] - seconds[c, 1] for c in widths),
        }
        estimate.rows.append(
            {"GPUs": str(ranks), "MB received": received / 1e6, **parts, "all": sum(parts.values())}
        )
    return [merging, estimate]


if __name__ == "__main__":
    print(*run(), sep="\n")
