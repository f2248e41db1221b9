"""Networks trained on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), for the INT8 benchmark."""

import gzip
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F

BATCH = 128


def load(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """`part` is "train" or "t10k". The pictures are padded to 3x32x32, and normalised."""

    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    pixels = F.pad(read("images-idx3", 16).view(-1, 1, 28, 28), [2] * 4) / 255
    return ((pixels - 0.22) / 0.33).expand(-1, 3, -1, -1), read("labels-idx1", 8).long()


def trained(name: str, folder: Path, cache: Path) -> torch.nn.Module:
    """timm's network after one epoch. The weights are kept in `cache`."""
    torch.manual_seed(0)
    model, file = timm.create_model(name, num_classes=10), cache / f"fashion-{name}.pt"
    if not file.exists():
        images, labels = load(folder, "train")
        batches = torch.randperm(len(labels)).split(BATCH)
        # Channels-last is much faster for depthwise convs. With RepVGG it ended the process.
        layout = torch.contiguous_format if "repvgg" in name else torch.channels_last
        model.to(memory_format=layout)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
        for batch in batches:
            x = images[batch].contiguous(memory_format=layout)
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(model.to(memory_format=torch.contiguous_format).state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval()
