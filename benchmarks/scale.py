"""An estimate of what the exchanges cost on many GPUs, from published latencies."""

import math

import torch
from torch import nn
from torchvision.models import resnet50

from .table import Table

RANKS, NODE = (8, 64, 512), 8
PEER_MEMORY, NCCL_IN_A_NODE, BETWEEN_NODES = 6e-6, 17e-6, 5e-6  # seconds
NETWORK_BYTES_A_SECOND = 50e9


def resnet50_widths() -> list[int]:
    with torch.device("meta"):
        return [m.num_features for m in resnet50().modules() if isinstance(m, nn.BatchNorm2d)]


def run() -> list[Table]:
    widths = resnet50_widths()
    count, own_bytes = 2 * len(widths), sum(8 * (1 + 2 * channels) for channels in widths)
    table = Table(
        "ResNet-50 on many GPUs: an estimate of the milliseconds that its exchanges add to a step",
        f"A step makes {count}. **Nothing here is measured.** On {NODE} GPUs with "
        "NVLink, a small all-reduce is reported to take 17 to 23 us in NCCL, and 6 us in one "
        "kernel over peer memory (github.com/sgl-project/sglang/issues/22734 and "
        "github.com/vllm-project/vllm/pull/8558). The estimate takes 17 and 6. For each doubling "
        "of the machines it adds two hops of 5 us, as NCCL's own model of a tree does "
        "(src/graph/tuning.cc), and the other machines' rows come at 400 Gb/s. Peer memory serves "
        'one machine, so beyond that it needs `group_size="node"`. Waiting for the slowest rank '
        "comes on top, and so does merging NCCL's rows, which `exchange` times.",
    )
    for ranks in RANKS:
        latency = count * (NCCL_IN_A_NODE + 2 * BETWEEN_NODES * math.log2(ranks / NODE))
        transfer = own_bytes * (ranks - NODE) / NETWORK_BYTES_A_SECOND
        table.rows.append(
            {
                "GPUs": str(ranks),
                "peer memory": 1e3 * count * PEER_MEMORY,
                "NCCL over all": 1e3 * (latency + transfer),
                "its latency": 1e3 * latency,
                "its transfer": 1e3 * transfer,
            }
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
