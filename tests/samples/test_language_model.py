import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import trainops
from tests.trainops.loss.reference import exact, own_classes, own_rows

SAMPLE = Path(__file__).parents[2] / "samples" / "language_model.py"
pytestmark = pytest.mark.slow


def gradients(device, batches):
    sample = runpy.run_path(str(SAMPLE))
    model = sample["LanguageModel"]().to(device, torch.float64)
    trunk, table = copy.deepcopy(model.trunk), exact(model.head.gather().weight)
    texts = sample["draw"](0)[: sum(batches)].to(device)
    logits = trunk(table[texts[:, :-1]]) @ table.T
    F.cross_entropy(logits.mT, texts[:, 1:]).backward()
    norm = torch.nn.utils.clip_grad_norm_([*trunk.parameters(), table], 0.1)

    fully_shard(model.trunk, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    model.bias = torch.nn.Parameter(table.new_zeros(1))  # a plain parameter beside FSDP's
    (model(texts[own_rows(batches)]) + 0 * model.bias).backward()
    assert_close(trainops.clip_grad_norm_(model, 0.1), norm)
    assert_close(model.head.weight.grad, table.grad[own_classes(len(table))], rtol=0, atol=1e-13)
    for ours, theirs in zip(model.trunk.parameters(), trunk.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad, rtol=0, atol=1e-13)


@pytest.mark.parametrize("batches", [[2, 3], [1, 4, 2]], ids=str)
def test_every_gradient_equals_one_process(ranks_on_device, device, batches):
    ranks_on_device(len(batches)).run(gradients, device, batches)


def learns():
    return runpy.run_path(str(SAMPLE))["train"](20, torch.device("cpu"))


def test_it_learns(ranks):
    assert ranks(2).run(learns)[0] < 1  # from 4.6
