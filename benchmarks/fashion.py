"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's package or $FASHION_MNIST."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Pictures of 1x28x28 in uint8, and their labels. `part` is "train" or "t10k"."""

    def values(name: str, header: int) -> torch.Tensor:
        if not (path := FOLDER / f"{part}-{name}-ubyte.gz").exists():
            raise SystemExit(f"No {path}. Install dataset-fashion-mnist, or set FASHION_MNIST.")
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header:])

    return values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8).long()
