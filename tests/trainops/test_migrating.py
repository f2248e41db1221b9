"""The examples of docs/migrating.md, as they are printed."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import trainops
from tests import manual
from tests.trainops.head.test_insightface import CLASSES, WIDTH, Run

HEAD, RESUME, SAVE, MARGIN, SPEECH, NESTED, QUANTISE = manual.examples("docs/migrating.md")


def test_insightface(tmp_path):
    theirs = Run("SGD", "cpu")
    theirs.step(0), theirs.save(tmp_path, 1)
    options = {"margin_list": (1.0, 0.5, 0.0), "interclass_filtering_threshold": 0}
    options |= {"embedding_size": WIDTH, "num_classes": CLASSES, "sample_rate": 1}
    exec(HEAD, names := {"cfg": SimpleNamespace(output=tmp_path, **options)})
    ours = Run("SGD", "cpu", names["module_partial_fc"].double())
    names |= {"backbone": ours.backbone, "opt": ours.optimizer, "lr_scheduler": ours.schedule}
    for seed in 1, 2:  # from their file, and then from the moved script's
        exec(RESUME, names)
        assert ours.step(seed) == pytest.approx(theirs.step(seed), rel=1e-9)
        theirs.save(tmp_path, 1)
        names["checkpoint"] = torch.load(tmp_path / "checkpoint_gpu_0.pt")
        exec(SAVE, names)
        torch.save(names["checkpoint"], tmp_path / "checkpoint_gpu_0.pt")

    names["images_per_class"] = torch.full((CLASSES,), 16.0)
    exec(MARGIN, names)
    head, features, labels = names["head"].double(), torch.randn(3, WIDTH).double(), torch.arange(3)
    angles = (F.normalize(features) @ F.normalize(head.weight).T).acos()
    logits = 64 * (angles + 0.35 * F.one_hot(labels, CLASSES)).cos()
    assert_close(head(features, labels), F.cross_entropy(logits, labels))


@pytest.mark.slow
def test_padded_speech():
    from tests.trainops.batchnorm.padding.reference import conformer

    plain, audio = conformer("layer").double(), torch.randn(1, 300).double()
    names = {"model": copy.deepcopy(plain), "audio": audio, "lengths": torch.tensor([143])}
    exec(SPEECH, names)
    expected = plain(audio[:, :143]).last_hidden_state
    assert_close(names["frames"][:, : expected.shape[1]], expected)
    exec(NESTED, names)


def quantise(path):
    from timm.layers import BatchNormAct2d
    from torchvision.models.resnet import BasicBlock

    from tests.export.models import operators, run_file

    stem = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), BasicBlock(4, 4)
    others = BatchNormAct2d(4), trainops.SyncBN(4, activation="relu")
    model = nn.Sequential(*stem, *others, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    trainops.convert_sync_batchnorm(model, fuse=True)
    before, rank = model[0].weight.detach().clone(), dist.get_rank()
    # The pool then averages 25 codes. An even number gives ties, which round either way.
    images, labels = torch.randn(4, 2, 8, 3, 7, 7), torch.randint(3, (4, 2, 8))
    images[:, 1] += 1  # so that a rank's own statistics are far from those of both
    batches = list(zip(images[:, rank], labels[:, rank], strict=True))
    names = {"model": model, "example": images[0, 0], "path": path, "batches": batches}
    with warnings.catch_warnings(action="ignore"):
        exec(QUANTISE, names)
    prepared = names["prepared"].eval().apply(torch.ao.quantization.disable_observer)
    layers = [m for m in prepared.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    assert len(layers) == 5 and not torch.equal(prepared.get_submodule("0").weight, before)
    if rank == 0:
        x = torch.randn(16, 3, 7, 7)
        expected = prepared(x).detach().numpy()
        step = [*prepared.children()][-1].scale.item()
        differences = np.abs(run_file(path, x)[0] - expected)
        assert differences.max() < 1.01 * step and np.median(differences) < 1e-5
        assert names["report"].passed and operators(path)["QuantizeLinear"] > 5
        assert operators(path)["BatchNormalization"] <= len(others)
    return [layer.running_mean.tolist() for layer in layers]


@pytest.mark.slow
def test_quantisation_aware_training(ranks, tmp_path):
    first, second = ranks(2).run(quantise, tmp_path / "model.onnx")
    assert first == second
