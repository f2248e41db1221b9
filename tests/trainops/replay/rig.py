"""Runs one training loop twice: captured on the ranks, and in plain float64 torch on one."""

import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

import trainops
from tests.trainops.batchnorm.reference import randomise

from .stand_in import replaying_on_the_cpu

STEPS, CLASSES = 50, 5


def small_resnet():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return randomise(nn.Sequential(*stem, BasicBlock(8, 8), *pool, nn.Linear(8, CLASSES)))


class Rig:
    def __init__(self, device, is_reference):
        torch.manual_seed(0)
        self.device, self.is_reference = device, is_reference
        self.core = self.model = small_resnet().to(device, torch.float64)
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.no_sync, self.captured = nullcontext, None
        self._data = torch.Generator().manual_seed(1)
        if not is_reference:
            trainops.convert_sync_batchnorm(self.core, dist.group.WORLD, fuse=True)

    def wrap(self, **options):
        if dist.is_initialized() and not self.is_reference:
            self.model = nn.parallel.DistributedDataParallel(self.model, **options)
            self.no_sync = self.model.no_sync
        return self.model

    def sgd(self):
        return torch.optim.SGD(self.core.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)

    def capture(self, step, optimizer, **options):
        if self.is_reference:
            return step
        self.captured = trainops.capture_step(step, self.core, optimizer, **options)
        return self.captured

    def batch(self, size=4, side=8, sizes=None):
        """This rank's share, or for the reference all."""
        sizes = sizes or [size] * self.ranks
        x = torch.randn(sum(sizes), 3, side, side, generator=self._data, dtype=torch.float64)
        y = torch.randint(CLASSES, (len(x),), generator=self._data)
        if not self.is_reference and self.ranks > 1:
            x, y = (whole.split(sizes)[dist.get_rank()].clone() for whole in (x, y))
        return x.to(self.device), y.to(self.device)

    def loss(self, logits, labels):
        """A sum, so that the ranks' losses average to that of one process for any shares."""
        ranks = 1 if self.is_reference else self.ranks
        return F.cross_entropy(logits, labels, reduction="sum") * ranks / 8

    def plain_step(self, optimizer):
        model, loss_of = self.model, self.loss

        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(model(x), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def compare(loop, device, least_replays=30):
    """`loop(rig)` returns (losses, whatever else must be equal). Returns the capture's stats."""
    results = []
    for rig in Rig(device, True), Rig(device, False):
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True, action="always") as said, replaying_on_the_cpu():
            losses, rest = loop(rig)
        losses = torch.stack(losses)
        if rig.ranks > 1 and not rig.is_reference:
            dist.all_reduce(losses)
            losses /= rig.ranks
        results.append({"losses": losses, "model": rig.core.state_dict(), "rest": rest})
    torch.testing.assert_close(results[1], results[0], rtol=1e-8, atol=1e-8)
    ours = [str(w.message) for w in said if "trainops" in str(w.message)]
    stats = rig.captured.stats
    assert stats.replays >= least_replays and not ours, (stats, ours)
    return stats
