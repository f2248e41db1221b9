"""The loss curve of a converted, fused model beside plain batch norm, on real data."""

import copy
from collections import defaultdict

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.models import resnet18

from trainops import convert_sync_batchnorm

from .measure import nccl_group
from .table import Table

SEEDS, EPOCHS, BATCH, TRAINING_SAMPLES = 10, 6, 64, 1408


def train(model: nn.Module, images: Tensor, labels: Tensor, autocast: bool) -> list[float]:
    """The mean loss of each epoch, and then the held-out accuracy in percent."""
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, EPOCHS * TRAINING_SAMPLES // BATCH
    )
    order, curve = torch.Generator().manual_seed(0), []
    for _ in range(EPOCHS):
        losses = []
        for batch in torch.randperm(TRAINING_SAMPLES, generator=order).cuda().split(BATCH):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        curve.append(torch.stack(losses).mean().item())
    with torch.no_grad():
        predictions = model.eval()(images[TRAINING_SAMPLES:]).argmax(1)
    return [*curve, 100 * (predictions == labels[TRAINING_SAMPLES:]).float().mean().item()]


def run() -> list[Table]:
    group, digits = nccl_group(), load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device="cuda").unsqueeze(1) / 16
    images = F.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.tensor(digits.target, device="cuda")
    curves = defaultdict(list)
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        plain = resnet18(num_classes=10).cuda()
        fused = convert_sync_batchnorm(copy.deepcopy(plain), group, fuse=True)
        curves["trainops, bf16"].append(train(fused, images, labels, True))
        curves["BatchNorm2d, bf16"].append(train(copy.deepcopy(plain), images, labels, True))
        curves["BatchNorm2d, fp32"].append(train(plain, images, labels, False))
    table = Table(
        "Convergence: mean training loss",
        "ResNet-18 on the UCI optical digits (E. Alpaydin and C. Kaynak) at 64x64, from the same "
        f"weights and in the same order. Means of {SEEDS} seeds; the last column is the standard "
        "deviation of the accuracy. The fp32 row shows how far rounding alone moves a curve.",
    )
    columns = [*(f"epoch {epoch + 1}" for epoch in range(EPOCHS)), "held-out accuracy, %"]
    for name, runs in curves.items():
        means = dict(zip(columns, torch.tensor(runs).mean(0).tolist(), strict=True))
        table.rows.append(
            {"model": name, **means, "spread": torch.tensor(runs)[:, -1].std().item()}
        )
    return [table]


if __name__ == "__main__":
    print(*run(), sep="\n")
