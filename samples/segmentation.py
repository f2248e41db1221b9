"""Trains a segmenter with SyncBN and the pixel loss, then exports a file that gives masks.

    torchrun --standalone --nproc-per-node 2 samples/segmentation.py [--compare]

A picture holds four handwritten digits, and a pixel's class is its digit or the background. They
are from scikit-learn's copy of the UCI optical digits set (E. Alpaydin and C. Kaynak).
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trainops
import trainops_export

BACKGROUND, CLASSES, IGNORED = 10, 11, 255
BATCH = 16  # on all ranks together
Data = tuple[Tensor, Tensor]  # pictures and their uint8 masks


def make_model() -> nn.Module:
    """Its logits have a quarter of the picture's height and width."""

    def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    stem = block(1, 16, stride=2), block(16, 32, stride=2)
    context = block(32, 32), block(32, 32, dilation=2), block(32, 32)
    return nn.Sequential(*stem, *context, nn.Conv2d(32, CLASSES, 1))


def load_data() -> tuple[Data, Data]:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[:1792]
    ink = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    ink = F.interpolate(ink, scale_factor=3, mode="bilinear")[:, 0]
    masks = torch.tensor(digits.target, dtype=torch.uint8)[order, None, None].expand_as(ink)
    # As in Pascal VOC, the outlines have no label.
    masks = masks.where(ink > 0.5, IGNORED).where(ink > 0.2, BACKGROUND)
    pictures, masks = (
        tiles.view(-1, 2, 2, 24, 24).transpose(2, 3).reshape(-1, 48, 48) for tiles in (ink, masks)
    )
    return (pictures[:352, None], masks[:352]), (pictures[352:, None], masks[352:])


def join_ranks() -> torch.device:
    gpus = torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank. gloo lets ranks share one, or do without.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def own_share(batch: Tensor) -> Tensor:
    return batch.tensor_split(dist.get_world_size())[dist.get_rank()]


def fit(model: nn.Module, loss_of: Callable[[Tensor], Tensor], count: int, epochs: int) -> Tensor:
    """Returns the mean loss of each epoch. `loss_of` takes the numbers of a batch's pictures."""
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, epochs * (count // BATCH))
    order, losses = torch.Generator().manual_seed(0), []
    for _ in range(epochs):
        for batch in torch.randperm(count, generator=order).view(-1, BATCH):
            loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
    return torch.stack(losses).view(epochs, -1).mean(1)


def train(data: Data, epochs: int, seed: int) -> tuple[nn.Module, Tensor]:
    pictures, masks = data
    torch.manual_seed(seed)
    model = trainops.convert_sync_batchnorm(make_model().to(pictures.device), fuse=True)
    replicated = nn.parallel.DistributedDataParallel(trainops.capture_module(model))

    def loss_of(batch: Tensor) -> Tensor:
        own = own_share(batch)
        logits = replicated(pictures[own])
        return trainops.pixel_cross_entropy(logits, masks[own], ignore_index=IGNORED)

    losses = fit(model, loss_of, len(masks), epochs)
    return model.eval(), losses


def train_plain(data: Data, epochs: int, seed: int) -> tuple[nn.Module, Tensor]:
    """The same without trainops, in one process that takes each whole batch."""
    pictures, masks = data
    torch.manual_seed(seed)
    model = make_model().to(pictures.device)

    def loss_of(batch: Tensor) -> Tensor:
        logits = F.interpolate(model(pictures[batch]), masks.shape[1:], mode="bilinear")
        return F.cross_entropy(logits, masks[batch].long(), ignore_index=IGNORED)

    losses = fit(model, loss_of, len(masks), epochs)
    return model.eval(), losses


@torch.no_grad()
def mean_iou(model: nn.Module, data: Data) -> float:
    """Every rank calls this, and counts its share of the pictures."""
    pictures, masks = map(own_share, data)
    confusion = torch.zeros(CLASSES, CLASSES, dtype=torch.int64, device=masks.device)
    trainops.pixel_cross_entropy(model(pictures), masks, ignore_index=IGNORED, confusion=confusion)
    return trainops.class_iou(confusion).nanmean().item()


def plain_mean_iou(predicted: Tensor, masks: Tensor) -> float:
    pairs = [((predicted == c) & (masks != IGNORED), masks == c) for c in range(CLASSES)]
    return torch.stack([(a & b).sum() / (a | b).sum() for a, b in pairs]).nanmean().item()


@torch.no_grad()
def predict(model: nn.Module, pictures: Tensor) -> Tensor:
    return F.interpolate(model(pictures), pictures.shape[2:], mode="bilinear").argmax(1)


def deploy(model: nn.Module, data: Data, folder: Path) -> None:
    pictures, masks = (part.cpu() for part in data)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "segmentation.onnx"
    torch.save(model.state_dict(), folder / "segmentation.pt")
    Console().print(trainops_export.export(model, pictures[:1], path, data=pictures[:8], mask=True))

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(["mask"], {session.get_inputs()[0].name: pictures.numpy()})
    from_onnx = torch.from_numpy(found)
    agreement = (from_onnx == predict(model, data[0]).cpu()).double().mean()
    print(f"ONNX Runtime: held-out mIoU {plain_mean_iou(from_onnx, masks):.2%}")
    print(f"Same class as PyTorch: {agreement:.3%} of the pixels")
    if agreement < 0.999:
        sys.exit(1)


def report(name: str, losses: Tensor, iou: float) -> None:
    curve = " ".join(f"{loss:.4f}" for loss in losses.tolist())
    print(f"{name}: loss by epoch {curve}, held-out mIoU {iou:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    parser.add_argument("--compare", action="store_true", help="then train in plain torch too")
    parser.add_argument("--output", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun --standalone --nproc-per-node 2.")

    device = join_ranks()
    training, held_out = ((x.to(device), y.to(device)) for x, y in load_data())
    model, losses = train(training, arguments.epochs, arguments.seed)
    iou, rank, ranks = mean_iou(model, held_out), dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    if rank > 0:
        return
    report(f"trainops on {ranks} ranks ({device.type})", losses, iou)
    if arguments.compare:
        plain, losses = train_plain(training, arguments.epochs, arguments.seed)
        report("Plain torch", losses, plain_mean_iou(predict(plain, held_out[0]), held_out[1]))
    deploy(model, held_out, arguments.output)


if __name__ == "__main__":
    main()
