"""SyncBN and the sharded head together, over many steps and under a training framework."""

import copy
import gc
import os

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import trainops


def make_backbone():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU())


def _memory_over_many_steps(device):
    last, rows = (2600, 64) if device == "cuda" else (1100, 300)  # gloo is slow
    group = dist.group.WORLD
    backbone = trainops.convert_sync_batchnorm(make_backbone().to(device), group, fuse=True)
    head = trainops.ShardedClassifier(8, 5, process_group=group).to(device)
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], 0.01, momentum=0.9)
    readings = []
    gc.disable()  # tensors must not wait for the collector either
    try:
        for step in range(last + 1):
            x = torch.randn(rows + step % 50, 6, device=device)
            optimizer.zero_grad()
            head(backbone(x), x[:, :5].argmax(1)).backward()
            optimizer.step()
            if step in (600, last):  # by then, torch's record of past collectives is full
                on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
                readings.append((psutil.Process().memory_info().rss, on_gpu))
    finally:
        gc.enable()
    assert backbone[1].num_batches_tracked == last + 1
    return readings


@pytest.mark.slow
def test_memory_stays_flat(ranks_on_device, device):
    # Two ranks: in a group of one, NCCL 2.28 itself leaks some bytes with each collective.
    for early, late in ranks_on_device(2).run(_memory_over_many_steps, device):
        assert late[0] - early[0] < 2 << 20  # one leaked activation a step would be 5 MB
        assert late[1] == early[1]


def _under_accelerate():
    from accelerate import Accelerator

    rank = str(dist.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(launcher, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2

    plain = make_backbone().double()
    model = trainops.convert_sync_batchnorm(copy.deepcopy(plain), fuse=True)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    plain_optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for x in torch.randn(3, 8, 6, dtype=torch.float64):
        labels, mine = x.argmax(1), slice(int(rank), None, 2)
        optimizer.zero_grad(), plain_optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(prepared(x[mine]), labels[mine]))
        F.cross_entropy(plain(x), labels).backward()
        optimizer.step(), plain_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_accelerate_equals_one_process(ranks):
    try:
        ranks(2).run(_under_accelerate)
    finally:
        ranks(2).close()  # Accelerate keeps state in the process
