"""A model stays fused in the ways that people run it, with few traces."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torchvision.models import detection, resnet

from tests.trainops.batchnorm.reference import assert_same_step, with_reference
from trainops import convert_sync_batchnorm, fusion_report

from .test_changes import image, ran_fused
from .test_fusion import Residual

RESIDUAL = {"bn1": "relu", "bn2": "add+relu", "shortcut.1": "residual"}


def count_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_ten_shapes_and_a_copy_need_two_traces(device):
    model, plain = with_reference(nn.Sequential(Residual(), nn.MaxPool2d(2), Residual()), device)
    convert_sync_batchnorm(model, fuse=True)
    before = count_graphs()
    for size in range(4, 14):
        assert_same_step(model, plain, torch.randn(2 + size % 3, 4, size, 2 * size + 1))
        assert ran_fused(model[2]) == RESIDUAL
    assert_same_step(twin := copy.deepcopy(model), plain, torch.randn(3, 4, 7, 7))
    assert count_graphs() - before == 2 and ran_fused(twin[2]) == RESIDUAL
    assert twin[0].bn1.num_batches_tracked == 1 + model[0].bn1.num_batches_tracked


def test_a_part_that_is_called_directly():
    model, plain = with_reference(nn.ModuleDict({"body": nn.Sequential(Residual(), Residual())}))
    convert_sync_batchnorm(model, fuse=True)
    assert_same_step(model["body"][1], plain["body"][1], image())
    assert ran_fused(model["body"][1]) == RESIDUAL and not ran_fused(model["body"][0])


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("way", ["inside", "reentrant", "around", "wrapper"])
def test_checkpoints(device, way):
    model, plain = with_reference(nn.Sequential(Residual(), Residual()), device)
    run, first = convert_sync_batchnorm(model, fuse=True), model[0]
    if way == "wrapper":
        run = nn.Sequential(*map(checkpoint_wrapper, model))
    else:
        run = Checkpointed(*([model] if way == "around" else model))
        run.reentrant = way == "reentrant"
    if way != "around":
        convert_sync_batchnorm(run, fuse=True)
    saved = []
    for _ in range(2):
        assert_same_step(model, plain, image(device), run)
        assert ran_fused(first) == RESIDUAL
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dim()) or t, abs):
        run(image(device).requires_grad_())
    assert saved.count(4) <= 2


def _fully_sharded(device):
    model, plain = with_reference(nn.Sequential(Residual(), Residual()), device)
    mesh, rank = init_device_mesh(device, (2,)), dist.get_rank()
    convert_sync_batchnorm(model, fuse=True)
    for part in *model, model:
        fully_shard(part, mesh=mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
    for step in range(4):
        x, before = image(device), count_graphs()
        y, expected = model(x.chunk(2)[rank]), plain(x)
        torch.testing.assert_close(y, expected.chunk(2)[rank])
        for output, optimizer in zip((y, expected), optimizers, strict=True):
            output.sin().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        assert ran_fused(model[0]) == ran_fused(model[1]) == RESIDUAL
        assert step < 2 or count_graphs() == before


@pytest.mark.slow
def test_fsdp2(ranks_on_device, device):
    ranks_on_device(2).run(_fully_sharded, device)


def _group_changes():
    model, plain = with_reference(Residual())
    x, rank = image(), dist.get_rank()
    alone = [dist.new_group([each]) for each in range(2)][rank]
    own = x.chunk(2)[rank]
    convert_sync_batchnorm(model, fuse=True)
    for group in None, alone, dist.group.WORLD:
        for layer in model.bn1, model.bn2, model.shortcut[1]:
            layer.process_group = group
        expected = plain(own) if group is alone else plain(x).chunk(2)[rank]
        torch.testing.assert_close(model(own), expected)
        assert ran_fused(model) == RESIDUAL
    model = convert_sync_batchnorm(Residual().double(), fuse=True, group_size="world")
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(own), plain(x).chunk(2)[rank])
    assert ran_fused(model) == RESIDUAL


@pytest.mark.slow
def test_a_group_that_changes_after_the_trace(ranks):
    ranks(2).run(_group_changes)


def _group_starts_late(store):
    rank = dist.get_rank()
    dist.destroy_process_group()
    model, plain = with_reference(Residual())
    own = (x := image()).chunk(2)[rank]
    torch.testing.assert_close(convert_sync_batchnorm(model, fuse=True)(own), plain(own))
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.testing.assert_close(model(own), plain(x).chunk(2)[rank])


@pytest.mark.slow
def test_a_default_group_that_starts_after_the_trace(ranks, tmp_path):
    ranks(2).run(_group_starts_late, tmp_path / "store")
    ranks(2).close()


@pytest.mark.slow
def test_a_detectors_matching_and_loss_stay_python(device):
    body = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 5, [3, 4])
    anchors = detection.anchor_utils.AnchorGenerator([(16,), (32,), (64,)], [(1.0,)] * 3)
    detector = detection.RetinaNet(backbone, 3, 64, 96, anchor_generator=anchors)
    model, plain = with_reference(detector, device)
    convert_sync_batchnorm(model, fuse=True)
    before = count_graphs()
    for count, width in (1, 64), (3, 64), (2, 96):
        images = list(torch.rand(2, 3, 64, width, dtype=torch.float64, device=device))
        boxes = images[0].new_tensor([[4, 4, 30, 40]]) + images[0].new_tensor(range(count))[:, None]
        targets = [{"boxes": boxes, "labels": boxes.new_ones(count, dtype=torch.long)}] * 2
        torch.testing.assert_close(model(images, targets), plain(images, targets))
    assert len(ran_fused(model)) == 12 and list(fusion_report(model).breaks) == [""]
    assert count_graphs() - before == 2


@pytest.mark.gpu
def test_torchs_graphed_callables_take_it():
    model, plain = with_reference(Residual(), "cuda")
    convert_sync_batchnorm(model, fuse=True)
    graphed = torch.cuda.make_graphed_callables(model, (image("cuda").requires_grad_(),))
    plain.load_state_dict(model.state_dict())
    assert_same_step(model, plain, image("cuda"), graphed)
    assert ran_fused(model) == RESIDUAL


SNAPSHOT = """
import sys, torch, torch._dynamo, torch._inductor.config, torch.ao.quantization
import torch.distributed.algorithms.join

def snapshot():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                found[name, key] = id(value)
                if isinstance(value, type):
                    found[name, key] = {k: id(v) for k, v in vars(value).items()}
                elif isinstance(value, dict) and ("hooks" in key or "FUSER" in key):
                    found[name, key] = len(value)
    return found | {"dynamo": torch._dynamo.config.get_config_copy()}

before = snapshot()
import trainops
after = snapshot()
changed = [key for key in before if before[key] != after[key]]
assert not changed, changed
model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU())
trainops.convert_sync_batchnorm(model, fuse=True)(torch.randn(4, 3))
assert snapshot() != after and snapshot()["dynamo"] == before["dynamo"]
"""


@pytest.mark.slow
def test_importing_changes_nothing_in_torch_and_tracing_no_setting():
    subprocess.run([sys.executable, "-c", SNAPSHOT], check=True)
