"""Trains an embedding with ArcFace on a sharded head, and resumes on any number of ranks.

    torchrun --standalone --nproc-per-node 2 samples/arcface.py checkpoint --epochs 3
    torchrun --standalone --nproc-per-node 3 samples/arcface.py checkpoint --epochs 6

An identity is a two-digit number, and a picture of it is two of scikit-learn's handwritten digits.
"""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import trainops

IDENTITIES = 100
EMBEDDING = 64
BATCH = 256  # on all ranks together
STEPS_PER_EPOCH = 50
TEST_BATCHES = 8


def make_backbone() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Flatten(), nn.Linear(256, EMBEDDING))


def draw(digits: tuple[Tensor, Tensor], count: int, seed: int) -> tuple[Tensor, Tensor]:
    """This rank's share of `count` pictures and their identities. Shares may differ in size."""
    images, labels = digits
    pairs = torch.randint(len(labels), (count, 2), generator=torch.Generator().manual_seed(seed))
    pairs = pairs[dist.get_rank() :: dist.get_world_size()]
    return images[pairs], 10 * labels[pairs[:, 0]] + labels[pairs[:, 1]]


def train(checkpoint: Path, epochs: int, device: torch.device) -> list[float]:
    """Trains until `epochs` are done. Returns the held-out accuracy after each that it ran."""
    pixels, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
    images = (pixels / 8 - 1).float()
    held_out = torch.arange(len(labels), device=device) % 5 == 0
    training, testing = ((images[part], labels[part]) for part in (~held_out, held_out))

    torch.manual_seed(0)
    backbone = make_backbone().to(device)
    head = trainops.ShardedClassifier(
        EMBEDDING,
        IDENTITIES,
        margin=trainops.ArcFace(scale=16, margin=0.3),
        sample_rate=0.5,
        sparse_grad=True,
        max_batch_size=math.ceil(BATCH / dist.get_world_size()),
        device=device,
    )
    # Only the backbone goes into DDP: each rank's head holds different classes.
    model = nn.ModuleDict({"backbone": DistributedDataParallel(backbone), "head": head})
    optimizer = trainops.SparseSGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)

    def train_on(pictures: Tensor, identities: Tensor) -> Tensor:
        loss = head(model["backbone"](pictures), identities)
        optimizer.zero_grad()
        loss.backward()
        trainops.clip_grad_norm_(model, max_norm=5.0)
        optimizer.step()
        return loss

    captured_step = trainops.capture_step(train_on, model, optimizer)
    done = 0
    with suppress(FileNotFoundError):
        done = trainops.load_checkpoint(checkpoint, model, optimizer)["epochs"]
        report(f"resuming after epoch {done} on {dist.get_world_size()} ranks")

    accuracies = []
    for epoch in range(done, epochs):
        for step in range(STEPS_PER_EPOCH):
            pictures, identities = draw(training, BATCH, seed=1 + epoch * STEPS_PER_EPOCH + step)
            loss = captured_step(pictures, identities)
        trainops.save_checkpoint(checkpoint, model, optimizer, extra={"epochs": epoch + 1})

        correct = torch.tensor(0, device=device)
        for seed in range(TEST_BATCHES):
            pictures, identities = draw(testing, BATCH, seed)
            _, best = head.topk(backbone(pictures), k=1)
            correct += (best[:, 0] == identities).sum()
        dist.all_reduce(correct)
        accuracies.append(correct.item() / (TEST_BATCHES * BATCH))
        report(f"epoch {epoch + 1}: loss {loss.item():.3f}, held-out accuracy {accuracies[-1]:.1%}")
    return accuracies


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="a folder to resume from and save to")
    parser.add_argument("--epochs", type=int, default=6, help="in all, with those already done")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")

    device, backend = torch.device("cpu"), "gloo"
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
        if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL needs a GPU for each rank
            backend = "nccl"
    dist.init_process_group(backend)
    train(arguments.checkpoint, arguments.epochs, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
