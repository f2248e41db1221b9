"""Trains a small language model whose tied embedding and output layer are split by token.

    torchrun --standalone --nproc-per-node 2 samples/language_model.py

The trunk is under FSDP2, and each rank has its own batch. A text counts upwards in steps of 7.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainops

VOCABULARY = 101
WIDTH = 32
LENGTH = 8
BATCH = 24  # on all ranks together


class Trunk(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)

    def forward(self, embedded: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH).to(embedded)
        return self.layer(embedded + self.positions, mask, is_causal=True)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = Trunk()
        self.head = trainops.ShardedClassifier(WIDTH, VOCABULARY)

    def forward(self, texts: Tensor) -> Tensor:
        hidden = self.trunk(self.head.embed(texts[:, :-1]))
        return self.head(hidden, texts[:, 1:])


def draw(step: int) -> Tensor:
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (first + 7 * torch.arange(LENGTH + 1)) % VOCABULARY


def train(steps: int, device: torch.device) -> float:
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    fully_shard(model.trunk, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    # torch's optimisers take FSDP's parameters and plain ones only in separate groups.
    groups = [{"params": part.parameters()} for part in (model.trunk, model.head)]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    for step in range(steps):
        loss = model(draw(step)[dist.get_rank() :: dist.get_world_size()].to(device))
        optimizer.zero_grad()
        loss.backward()
        trainops.clip_grad_norm_(model, max_norm=1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    return loss.item()


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(__doc__)
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(60, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
