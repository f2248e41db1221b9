"""The model and data that the trainers are given."""

import torch
from torch import nn

import trainops

BATCH, CLASSES, CLIP = 12, 7, 0.05


def make_backbone():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = make_backbone()
        self.head = trainops.ShardedClassifier(4, CLASSES, bias=True)

    def forward(self, x, labels, **_):  # for such a signature Transformers scales the loss
        return {"loss": self.head(self.backbone(x), labels)}


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)


def samples():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2 * BATCH, 5, generator=generator)
    return [{"x": x, "labels": torch.tensor(i % CLASSES)} for i, x in enumerate(inputs)]
