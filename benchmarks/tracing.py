"""What tracing costs: the first call, and the traces that ten input shapes need."""

import time

import torch
from torch import nn
from torchvision import models

import trainops

from .table import Table

MODELS = "resnet50", "densenet121", "efficientnet_b0"


def _seconds(model: nn.Module, side: int) -> float:
    device = next(model.parameters()).device
    start = time.perf_counter()
    model(torch.randn(2, 3, side, side, device=device)).sum().backward()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def run() -> list[Table]:
    table = Table(
        "Tracing a fused model: seconds",
        "Forward and backward of two images of 64 x 64, after the unfused model has run once. Nine "
        "larger sizes follow. The first row also pays for importing the tracer.",
    )
    counters = torch._dynamo.utils.counters["stats"]
    for name in MODELS:
        model = models.get_model(name).to("cuda" if torch.cuda.is_available() else "cpu")
        _seconds(trainops.convert_sync_batchnorm(model), 64)
        trainops.convert_sync_batchnorm(model, fuse=True)
        before = counters["unique_graphs"]
        first, second, *rest = (_seconds(model, side) for side in range(64, 144, 8))
        table.rows.append(
            {
                "model": name,
                "first call": first,
                "second size": second,
                "slowest later size": max(rest),
                "traces": str(counters["unique_graphs"] - before),
            }
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
