"""Each file that commit e8ae51e wrote opens, and holds what it held. `write_v2.py` made them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import trainops
from tests.export.models import run_file
from tests.released import models
from tests.released.test_stored import (
    assert_holds,
    assert_trains_fused,
    pickled_again,
    plain_model,
    unpickle,
    unpickle_safely,
)
from tests.trainops.loss.reference import own_classes
from trainops_export import load_model, load_report, verify

V2 = Path(__file__).parent / "v2"


@pytest.mark.slow
@pytest.mark.parametrize("load", [unpickle, unpickle_safely, pickled_again])
@pytest.mark.parametrize(
    ("style", "fused"),
    [("torchvision_style", "Relu"), ("timm_style", "Silu"), ("mobile_style", "Hardswish")],
)
def test_a_fused_model_that_has_run(style, fused, load, device):
    model = load(style, V2)
    model.zero_grad()
    assert_trains_fused(model, plain_model(style, V2), device, [f"{fused}Backward0"])


def test_an_eval_program():
    program, x = load_model(str(V2 / "eval.pt2")), models.images()
    assert_close(program.module()(x), plain_model("mobile_style", V2).eval()(x))


def test_heads_with_the_newer_options():
    parts, stored = unpickle("parts", V2), load_file(V2 / "parts.safetensors")
    assert_close(nn.ModuleDict(parts).state_dict(), stored, rtol=0, atol=0)
    assert parts["combined"].margin == trainops.CombinedMargin(20, 1.0, 0.3, 0.1)
    x, labels = torch.randn(6, models.FEATURES), torch.arange(6)
    logits = 2 * torch.tanh(x.double() @ stored["capped.weight"].double().T / 2)
    assert_close(parts["gathered"](x), logits.float())
    assert_close(parts["capped"](x, labels), F.cross_entropy(logits, labels).float())
    assert parts["combined"](x, labels) > 0 and parts["adaptive"](x, labels) > 0
    with pytest.raises(ValueError, match="already known to be sharded"):
        trainops.mark_sharded(parts["marked"], models.CLASSES)


def _splits_by_its_size():
    layer, rank = unpickle("sized", V2), dist.get_rank()
    layer(torch.full((1, 3), float(rank)))
    assert_close(layer.running_mean, torch.full((3,), 0.05 if rank < 2 else 0.25))


@pytest.mark.slow
def test_a_pickled_group_with_a_size(ranks):
    ranks(4).run(_splits_by_its_size)


def fresh():
    backbone = models.Counts({"seen": {3: 0}, "sums": []})
    head = trainops.ShardedClassifier(models.FEATURES, 8)
    model = nn.ModuleDict({"backbone": backbone, "head": head})
    return model, torch.optim.Adam(model.parameters())


def assert_resumed(model, optimizer):
    stored, weight = load_file(V2 / "checkpoint.safetensors"), model["head"].weight
    assert torch.equal(weight, stored["weight"][own_classes(8)])
    assert torch.equal(optimizer.state[weight]["exp_avg"], stored["exp_avg"][own_classes(8)])


def _resumes():
    model, optimizer = fresh()
    assert trainops.load_checkpoint(V2 / "checkpoint", model, optimizer) == Path("runs/first")
    assert_resumed(model, optimizer)
    assert_close(
        model["backbone"].counts, {"seen": {3: 5}, "sums": [torch.ones(2), torch.zeros(1)]}
    )
    with pytest.raises(ValueError, match="another kind of optimiser than Adamax"):
        trainops.load_checkpoint(V2 / "checkpoint", model, torch.optim.Adamax(model.parameters()))


@pytest.mark.slow
def test_a_checkpoint_with_extra_state(ranks):
    _resumes()
    ranks(3).run(_resumes)


def _loads_its_own_file():
    (model, optimizer), rank = fresh(), dist.get_rank()
    own, other = (torch.load(V2 / f"rank{each}.pt") for each in (rank, 1 - rank))
    with pytest.raises(ValueError, match="holds classes"):
        model.load_state_dict(other["model"])
    model.load_state_dict(own["model"])
    optimizer.load_state_dict(own["optimizer"])
    optimizer.step()  # with no gradient, it changes nothing
    assert_resumed(model, optimizer)
    optimizer.load_state_dict(torch.load(V2 / "rank0.pt")["optimizer"])
    with pytest.raises(RuntimeError, match="all ranks load one rank's file"):
        optimizer.step()

    x, labels = torch.ones(2, models.FEATURES), torch.arange(2)
    assert_close(unpickle(f"head_rank{rank}", V2)(x, labels), model["head"](x, labels))
    with pytest.raises(RuntimeError, match="holds classes"):
        unpickle(f"head_rank{1 - rank}", V2)(x, labels)


def test_a_file_for_each_rank(ranks):
    ranks(2).run(_loads_its_own_file)


@pytest.mark.parametrize("name", ["int8", "quantize", "profile", "conditions"])
def test_the_newer_reports(name):
    file = V2 / f"{name}_report.json"
    report, stored = load_report(file), json.loads(file.read_text())
    assert stored.pop("version") == 1
    assert_holds(report.to_dict(), stored)
    assert ".onnx" in str(report) and "<html" in report.to_html()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8.onnx", "int8_cpu.onnx"])
def test_an_int8_file_with_rescaled_layers(name):
    model, x = plain_model("plain_convolutions", V2), models.samples()
    report = verify(model, V2 / name, x)
    assert report.passed and "2" in {layer.name for layer in report.layers}
    assert max(layer.error for layer in report.layers) < 0.1  # the scales go from 0.1 to 10


@pytest.mark.slow
def test_a_file_with_a_condition_on_its_sizes():
    file, x = V2 / "conditions.onnx", models.images()
    np.testing.assert_allclose(run_file(file, x)[0], x.double().mean(2), atol=1e-6)
    (condition,) = verify(models.Pads(), file, x).conditions
    assert condition.rule == "(((-1)*height) % 4) == 0"
    assert not verify(models.Pads(), file, x[:, :, :10]).passed


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_ops_that_training_programs_name(device, is_masked):
    x, residual = torch.randn(2, 5, 3, 4, dtype=torch.float64, device=device)
    weight, bias = torch.randn(2, 3, dtype=torch.float64, device=device)
    x.requires_grad_()
    if is_masked:
        mask = torch.arange(5, device=device)[:, None].expand(5, 4) < 3
        y, _ = torch.ops.trainops.masked_batch_norm(x, mask, weight, bias, 1e-5, 0.2, None)
        expected = F.leaky_relu(F.batch_norm(x[:3], None, None, weight, bias, True), 0.2)
        expected = F.pad(expected, (0, 0, 0, 0, 0, 2))
    else:
        y, _ = torch.ops.trainops.batch_norm(x, residual, weight, bias, 1e-5, True, 0.0, None)
        expected = F.silu(F.batch_norm(x, None, None, weight, bias, True) + residual)
    gradients = [torch.autograd.grad(each, x, residual) for each in (y, expected)]
    torch.testing.assert_close((y, gradients[0]), (expected, gradients[1]))
