"""Trains on handwritten digits with SyncBN and a sharded head, then exports and compares.

    torchrun --standalone --nproc-per-node 2 samples/digits.py

The data is scikit-learn's copy of the UCI optical digits set (E. Alpaydin and C. Kaynak).
"""

import argparse
import os
import sys
from pathlib import Path

import onnxruntime
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainops
import trainops_export

FEATURES, CLASSES, BATCH = 64, 10, 32


def make_backbone() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    blocks = block(1, 32), block(32, 32), block(32, FEATURES, stride=2)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def make_model() -> nn.Module:
    """The model for inference: `trainops export samples/digits.py:make_model --weights ...`."""
    return nn.Sequential(make_backbone(), nn.Linear(FEATURES, CLASSES))


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    splits = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    training, held_out = (TensorDataset(images[split], labels[split]) for split in splits)
    return training, held_out


def join_ranks() -> torch.device:
    gpus = torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank. gloo lets ranks share one, or do without.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def train(data: TensorDataset, epochs: int, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    backbone = trainops.convert_sync_batchnorm(make_backbone().to(device), fuse=True)
    replicated = nn.parallel.DistributedDataParallel(backbone)
    # Each rank holds other classes, so the head stays outside DDP.
    head = trainops.ShardedClassifier(FEATURES, CLASSES, bias=True, max_batch_size=BATCH).to(device)

    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch_size=BATCH, sampler=sampler)
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(loader))

    def step(images: Tensor, labels: Tensor) -> None:
        loss = head(replicated(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    captured_step = trainops.capture_step(step, [replicated, head], optimizer)
    title = f"Training on {dist.get_world_size()} ranks ({device.type})"
    for epoch in track(range(epochs), title, disable=dist.get_rank() > 0):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            captured_step(images, labels)
            schedule.step()
    trainops.recompute_statistics(backbone, loader)
    return nn.Sequential(backbone, head.gather()).eval()


def deploy(model: nn.Module, images: Tensor, labels: Tensor, folder: Path) -> None:
    console = Console()
    folder.mkdir(parents=True, exist_ok=True)
    onnx_path = folder / "digits.onnx"
    torch.save(model.state_dict(), folder / "digits.pt")
    console.print(trainops_export.export(model, images[:1], onnx_path, data=images))
    try:
        engine = trainops_export.build_engine(onnx_path, folder / "digits.engine", batch="1:64:512")
        console.print(engine)
    except trainops_export.ExportError as error:
        print(f"No TensorRT engine: {error}")

    with torch.no_grad():
        from_torch = model(images.to(next(model.parameters()).device)).argmax(1).cpu()
    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    from_onnx = torch.from_numpy(logits).argmax(1)
    for runtime, predictions in ("PyTorch", from_torch), ("ONNX Runtime", from_onnx):
        print(f"Held-out accuracy, {runtime}: {(predictions == labels).float().mean():.2%}")
    print(f"Same prediction: {(from_torch == from_onnx).sum()} of {len(labels)}")
    if not torch.equal(from_torch, from_onnx):
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--output", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun, as in `make demo`.")

    training, held_out = load_data()
    model = train(training, arguments.epochs, join_ranks())
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        images, labels = held_out.tensors
        deploy(model, images, labels, arguments.output)


if __name__ == "__main__":
    main()
