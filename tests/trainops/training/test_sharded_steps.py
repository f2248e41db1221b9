import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

from tests.trainops.loss import reference
from tests.trainops.loss.reference import own_classes, own_rows
from trainops import ArcFace, ShardedClassifier, SparseSGD, clip_grad_norm_, exclude_from_ddp


class Model(nn.Module):
    def __init__(self, classes=7, **options):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
        self.head = ShardedClassifier(4, classes, **options)

    def forward(self, inputs, target):
        return self.head(self.backbone(inputs), target)


def one_step(device, batches, classes):
    for kind, inside, norm_type in [
        ({"bias": True}, False, None),
        ({"margin": ArcFace(8.0)}, True, 2.0),
        ({"bias": True}, True, math.inf),
    ]:
        model = Model(classes, **kind).to(device, torch.float64)
        inputs = torch.randn(sum(batches), 5, device=device, dtype=torch.float64)
        target = torch.randint(classes, (sum(batches),), device=device)

        alone = nn.ModuleList([copy.deepcopy(model.backbone), model.head.gather()])
        logits = reference.head_logits(
            alone[0](inputs), *alone[1].parameters(), margin=model.head.margin, target=target
        )
        reference.cross_entropy(logits, target).backward()

        if inside:
            model = DistributedDataParallel(exclude_from_ddp(model))
        else:
            model.backbone = DistributedDataParallel(model.backbone)
        model(inputs[own_rows(batches)], target[own_rows(batches)]).backward()
        if norm_type:
            expected = nn.utils.clip_grad_norm_(alone.parameters(), 0.01, norm_type)
            assert expected > 0.01
            torch.testing.assert_close(clip_grad_norm_(model, 0.01, norm_type), expected)
        for each in (model, alone):
            torch.optim.SGD(each.parameters(), lr=1.0).step()
        for (name, got), wanted in zip(model.named_parameters(), alone.parameters(), strict=True):
            wanted = wanted[own_classes(classes)] if "head" in name else wanted
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("batches", "classes"), [([2, 7], 7), ([5, 0, 3], 7), ([1, 2, 3], 2)])
def test_a_step_beside_ddp_equals_one_process(ranks_on_device, device, batches, classes):
    ranks_on_device(len(batches)).run(one_step, device, batches, classes)


def wrapped_whole():
    model = DistributedDataParallel(Model(8))
    with pytest.raises(RuntimeError, match="exclude_from_ddp"):
        model(torch.ones(1, 5), torch.tensor([0]))
    with pytest.raises(ValueError, match="before wrapping"):
        exclude_from_ddp(model)


def test_a_head_left_inside_ddp_is_an_error(ranks):
    ranks(2).run(wrapped_whole)


def scaled_steps(device):
    for sparse, overflow in itertools.product([False, True], [False, True]):
        model = Model(40, sample_rate=0.5, sparse_grad=sparse).to(device)
        model.backbone = DistributedDataParallel(model.backbone)
        optimizer = SparseSGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = ShardedGradScaler(device, init_scale=256.0)
        before = [parameter.clone() for parameter in model.parameters()]
        with torch.autocast(device, torch.float16):
            loss = model(torch.randn(4, 5, device=device), torch.arange(4, device=device))
        scaler.scale(loss).backward()
        if overflow and dist.get_rank() == 1:
            gradient = model.head.weight.grad
            (gradient._values() if sparse else gradient)[0, 0] = torch.inf
        scaler.unscale_(optimizer)
        clip_grad_norm_(model, 1.0)
        scaler.step(optimizer)
        scaler.update()
        for old, new in zip(before, model.parameters(), strict=True):
            assert torch.equal(old, new) == overflow and new.isfinite().all()
        assert scaler.get_scale() == (128 if overflow else 256)


def test_overflow_in_one_shard_makes_all_ranks_skip_the_step(ranks_on_device, device):
    ranks_on_device(2).run(scaled_steps, device)


def test_clipping_accumulated_sparse_gradients(device):
    model = Model(40, bias=True, sample_rate=0.5, sparse_grad=True).to(device)
    for _ in range(2):
        model(torch.randn(4, 5, device=device), torch.arange(4, device=device)).backward()

    def gradients():
        return torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()])

    before = gradients()
    norm = clip_grad_norm_([model.backbone, model.head], 0.01)
    assert norm.item() == pytest.approx(before.norm().item())
    torch.testing.assert_close(gradients(), before * 0.01 / before.norm())


def test_helpers_refuse_what_cannot_show_its_shards():
    with pytest.raises(TypeError, match="pass the model"):
        clip_grad_norm_(Model().parameters(), 1.0)
    with pytest.raises(ValueError, match="holds no ShardedClassifier"):
        exclude_from_ddp(nn.Linear(1, 1))
