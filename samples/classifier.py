"""Trains one of torchvision's classifiers on a folder of pictures, with SyncBN and a captured step.

    torchrun --standalone --nproc-per-node 2 samples/classifier.py pictures --model resnet50

pictures/train/ and pictures/val/ each hold a subfolder for each class.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import datasets, models, transforms

import trainops


def load_data(folder: Path, name: str) -> tuple[datasets.ImageFolder, datasets.ImageFolder]:
    """Validation uses the transform that `trainops export torchvision:NAME` puts into the file."""
    preset = models.get_model_weights(name).DEFAULT.transforms()
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(preset.crop_size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(preset.mean, preset.std),
        ]
    )
    training = datasets.ImageFolder(folder / "train", augment)
    validation = datasets.ImageFolder(folder / "val", preset)
    if validation.classes != training.classes:
        raise SystemExit(f"{folder}/train and {folder}/val must have the same subfolders.")
    return training, validation


def to_device(images: Tensor, device: torch.device) -> Tensor:
    return images.to(device, memory_format=torch.channels_last, non_blocking=True)


@torch.no_grad()
def top1(model: nn.Module, data: datasets.ImageFolder, batch: int, device: torch.device) -> float:
    """Each rank counts its share. In eval mode they need not have as many batches."""
    own = Subset(data, range(dist.get_rank(), len(data), dist.get_world_size()))
    correct = torch.zeros((), device=device)
    for images, labels in DataLoader(own, batch):
        correct += (model(to_device(images, device)).argmax(1) == labels.to(device)).sum()
    dist.all_reduce(correct)
    return correct.item() / len(data)


def train(options: argparse.Namespace, device: torch.device) -> None:
    training, validation = load_data(options.folder, options.model)
    sampler: DistributedSampler[int] = DistributedSampler(training)
    loader = DataLoader(
        training,
        options.batch,
        sampler=sampler,
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
    )

    model = models.get_model(options.model, num_classes=len(training.classes))
    model.to(device, memory_format=torch.channels_last)
    trainops.convert_sync_batchnorm(model, fuse=True)
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4, fused=True)
    steps = options.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, steps)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(ddp(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    captured_step = trainops.capture_step(step, ddp, optimizer)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            loss = captured_step(to_device(images, device), labels.to(device, non_blocking=True))
        accuracy = top1(model.eval(), validation, options.batch, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss:.3f}, top-1 {accuracy:.2%}", flush=True)
            options.output.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), draft := options.output / "classifier.partial")
            draft.replace(options.output / "classifier.pt")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.05, help="at its peak")
    parser.add_argument("--workers", type=int, default=4, help="that load pictures, on each rank")
    parser.add_argument("--output", type=Path, default=Path("outputs"))
    return parser.parse_args(arguments)


def main() -> None:
    options, device = parse(), torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun --standalone --nproc-per-node 2.")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
