"""The loss curve of a converted, fused model beside plain batch norm, on real data."""

import copy
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from trainops import capture_step, convert_sync_batchnorm, folded_layers

from . import fashion
from .measure import nccl_group
from .table import Table

SEEDS, EPOCHS, BATCH = 3, 4, 250


def load(part: str) -> tuple[Tensor, Tensor]:
    images, labels = (x.cuda() for x in fashion.load(part))
    return F.interpolate(images / 127.5 - 1, 56, mode="bilinear"), labels


def train(model: nn.Module, data: list[tuple[Tensor, Tensor]]) -> list[float]:
    """The mean loss of each epoch, and then the test accuracy in percent."""
    (images, labels), (test_images, test_labels) = data
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, EPOCHS * len(labels) // BATCH)

    def scores(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))

    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(scores(images[batch]).float(), labels[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    captured = capture_step(step, model, optimizer, strict=True)
    order, curve = torch.Generator().manual_seed(0), []
    for _ in range(EPOCHS):
        batches = torch.randperm(len(labels), generator=order).cuda().split(BATCH)
        curve.append(torch.stack([captured(batch) for batch in batches]).mean().item())
    model.eval()
    with torch.no_grad():
        predictions = torch.cat([scores(x).argmax(1) for x in test_images.split(BATCH)])
    return [*curve, 100 * (predictions == test_labels).float().mean().item()]


def run() -> list[Table]:
    group, data = nccl_group(), [load("train"), load("t10k")]
    curves = defaultdict(list)
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        plain = ResNet(Bottleneck, [2, 2, 1, 1], 10).cuda().to(memory_format=torch.channels_last)
        fused = convert_sync_batchnorm(copy.deepcopy(plain), group, fuse=True, fold="always")
        curves["trainops"].append(train(fused, data))
        curves["BatchNorm2d"].append(train(plain, data))
    table = Table(
        "Convergence: mean training loss",
        "A ResNet of six bottleneck blocks on Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf) at "
        "56x56 in bf16, from the same weights and in the same order. trainops folds wherever it "
        f"can: {len(folded_layers(fused))} layers. Means of {SEEDS} seeds; the last column is the "
        "standard deviation of the accuracy.",
    )
    columns = [*(f"epoch {epoch + 1}" for epoch in range(EPOCHS)), "test accuracy, %"]
    for name, runs in curves.items():
        means = dict(zip(columns, torch.tensor(runs).mean(0).tolist(), strict=True))
        table.rows.append(
            {"model": name, **means, "spread": torch.tensor(runs)[:, -1].std().item()}
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
