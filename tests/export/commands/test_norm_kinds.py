"""Every kind of batch norm that people train with, and the families that others leave unfolded."""

import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d
from torch import nn

import trainops
from tests.export.models import assert_computes, operators, randomised, small_net
from trainops_export import ExportError, export


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    "norm",
    [
        nn.SyncBatchNorm,
        BatchNormAct2d,
        torchvision.ops.FrozenBatchNorm2d,
        pytest.param(lambda c: nn.BatchNorm2d(c, affine=False), id="not affine"),
        pytest.param(lambda c: trainops.SyncBN(c, activation="relu"), id="SyncBN"),
    ],
)
@pytest.mark.slow
def test_each_kind_folds_under_its_own_name(path, norm):
    model, x = small_net(norm=norm), torch.randn(2, 3, 8, 8)
    report = export(model, x, path)
    assert [(fate.name, fate.into) for fate in report.folding.batch_norms] == [
        ("bn1", ["conv1"]),
        ("bn2", ["conv2"]),
    ]
    assert not {"BatchNormalization", "Mul", "Add"} & set(operators(path))
    assert_computes(path, model, x)


@pytest.mark.slow
def test_a_fused_resnet_exports_as_the_plain_one(path):
    def resnet():
        torch.manual_seed(0)
        blocks = torchvision.models.resnet.BasicBlock
        return randomised(torchvision.models.ResNet(blocks, [1, 1, 1, 1], num_classes=4))

    x = torch.randn(2, 3, 32, 32)
    report = export(trainops.convert_sync_batchnorm(resnet(), fuse=True).train(), x, path)
    assert len(report.folding.folded) == 12 and not report.folding.kept
    assert_computes(path, resnet(), x)


def with_head(margin=None):
    return nn.Sequential(small_net(6), trainops.ShardedClassifier(6, 7, margin=margin)).eval()


@pytest.mark.parametrize("margin", [None, trainops.ArcFace()])
@pytest.mark.slow
def test_a_sharded_head_exports_its_logits(path, margin):
    model, x = with_head(margin), torch.randn(2, 3, 8, 8)
    export(model, x, path)
    assert_computes(path, nn.Sequential(model[0], model[1].gather()), x)


def export_one_shard(path):
    with pytest.raises(ExportError, match=r"only this rank's classes\. Call its gather"):
        export(with_head(), torch.randn(2, 3, 8, 8), path)


def test_one_ranks_part_of_a_head_is_refused(ranks, path):
    ranks(2).run(export_one_shard, path)


@pytest.mark.parametrize(
    ("name", "size", "norms", "convs"), [("levit_128s", 224, 52, 4), ("repvgg_a0", 32, 61, 22)]
)
@pytest.mark.slow
def test_no_batch_norm_is_left(path, name, size, norms, convs):
    model, x = randomised(timm.create_model(name)), torch.randn(1, 3, size, size)
    report = export(model, x, path)
    assert (len(report.folding.folded), report.folding.kept) == (norms, [])
    assert (operators(path)["BatchNormalization"], operators(path)["Conv"]) == (0, convs)
    assert_computes(path, model, x, tolerance=1e-4)
