"""Each file that commit 13a524e wrote opens, and holds what it held. `write_v1.py` made them."""

import collections
import copy
import importlib
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import trainops
from tests.export.engine.support import builds_engines, with_wrong_variance
from tests.export.models import assert_computes
from tests.released import models
from tests.trainops.loss.reference import head_logits, own_classes
from trainops_export import build_engine, load_model, load_report, load_weights, verify

V1 = Path(__file__).parent / "v1"
FUSED = {
    "torchvision_style": {
        "1": "relu+max_pool",
        "4.bn1": "relu",
        "4.bn2": "add+relu",
        "5.bn1": "relu",
        "5.bn2": "add+relu",
    },
    "timm_style": {"0.bn": "silu", "1.bn1": "relu", "1.bn2": "relu"},
}


def plain_model(style="torchvision_style", folder=V1):
    model = getattr(models, style)()
    model.load_state_dict(load_file(folder / f"{style}.safetensors"))
    return model


def unpickle(name, folder=V1):
    return torch.load(folder / f"{name}.pickle", weights_only=False)


def unpickle_safely(name, folder=V1):
    """As a user does: looks up the classes that the file names, and allows those."""
    path, allowed = folder / f"{name}.pickle", [collections.defaultdict, dict]
    for dotted in torch.serialization.get_unsafe_globals_in_checkpoint(path):
        module, _, member = dotted.rpartition(".")
        allowed.append((getattr(importlib.import_module(module), member), dotted))
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, weights_only=True)


def pickled_again(name, folder=V1):
    torch.save(unpickle(name, folder), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def node_names(tensor):
    names, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        names.add(node.name())
        pending += [source for source, _ in node.next_functions if source]
    return names


@pytest.mark.slow
@pytest.mark.parametrize("load", [unpickle, unpickle_safely, pickled_again])
@pytest.mark.parametrize("style", FUSED)
def test_a_fused_model_comes_back_fused_and_trains(style, load, device):
    model = load(style)
    assert FUSED[style].items() <= trainops.fused_layers(model).items()
    assert_trains_fused(model, plain_model(style), device)


def assert_trains_fused(model, plain, device, fused=("ReluBackward0", "SiluBackward0")):
    # On a GPU, torch's hardswish is right only to float32.
    model, plain, x = model.to(device).double(), plain.double(), models.images().double()
    outputs = model(x.to(device)).cpu(), plain(x)
    assert node_names(outputs[0]).isdisjoint(fused) and node_names(outputs[1]) & set(fused)
    assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    assert_close(copy.deepcopy(model).eval()(x.to(device)).cpu(), plain.eval()(x))
    reverted = trainops.revert_sync_batchnorm(model)
    assert list(map(type, reverted.modules())) == list(map(type, plain.modules()))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in reverted.modules())


@pytest.mark.parametrize("name", ["layer", "reverted"])
def test_a_layer_keeps_its_options(name):
    layer, values, x = unpickle("parts")[name], load_file(V1 / "parts.safetensors"), models.images()
    mean, var, weight, bias = (values[k] for k in ("running_mean", "running_var", "weight", "bias"))
    expected = F.batch_norm(x, mean, var, weight, bias, training=True)
    assert_close(layer(x, x), F.leaky_relu(expected + x, 0.2))
    assert_close(layer.running_var, var)


def test_a_head_with_a_margin_and_its_companions():
    parts, weight = unpickle("parts"), load_file(V1 / "parts.safetensors")["head"]
    assert parts["margin"] == trainops.CosFace(20, 0.2)
    x, labels = torch.randn(6, models.FEATURES), torch.arange(6)
    exact = weight.double().requires_grad_()
    logits = head_logits(x.double(), exact, margin=trainops.ArcFace(30, 0.4), target=labels)
    expected = F.cross_entropy(logits, labels, label_smoothing=0.1)
    loss = parts["head"](x, labels)
    assert_close(loss, expected.float())
    (loss + expected).backward()
    parts["optimizer"].step()
    assert_close(parts["head"].weight, (exact - 0.5 * exact.grad).float())

    scores = parts["gathered"](x)
    assert_close(scores, 30 * F.normalize(x) @ F.normalize(weight).T)
    expected = F.cross_entropy(scores, labels, label_smoothing=0.2)
    assert_close(parts["loss"](scores, labels), expected)
    assert_close(parts["parts_loss"](True, False, labels, scores), F.cross_entropy(scores, labels))


def _finds_its_subgroup():
    layer, x = unpickle("subgroup"), torch.full((1, 3), float(dist.get_rank()))
    with pytest.raises(RuntimeError, match=r"ranks \[0, 1\], which does not exist"):
        layer(x)
    subgroup = dist.new_group([0, 1])
    assert layer.process_group is subgroup
    layer(x)
    assert_close(layer.running_mean, torch.full((3,), 0.05))


@pytest.mark.slow
def test_a_pickled_subgroup(ranks):
    ranks(2).close()  # a group's name counts the groups before it
    ranks(2).run(_finds_its_subgroup)


def test_a_syncbn_state_dict():
    model = trainops.convert_sync_batchnorm(models.torchvision_style(), fuse=True)
    model.load_state_dict(torch.load(V1 / "syncbn_state.pt"))
    assert_close(model.state_dict(), plain_model().state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 wrote it")
def test_an_eval_program():
    program = load_model(str(V1 / "eval.pt2"))
    assert_close(program.module()(models.images()), plain_model().eval()(models.images()))


def _resumes():
    head = trainops.ShardedClassifier(models.FEATURES, models.CLASSES, bias=True)
    backbone = trainops.convert_sync_batchnorm(models.backbone(), fuse=True)
    model = nn.ModuleDict({"backbone": backbone, "head": head})
    optimizer = torch.optim.SGD(model.parameters(), 5.0)
    extra = trainops.load_checkpoint(V1 / "checkpoint", model, optimizer)
    assert extra == {"epoch": 3, "best": [0.5]}
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.1, 0.9)
    loaded = dict(model.named_parameters())
    loaded |= {f"momentum.{n}": optimizer.state[p]["momentum_buffer"] for n, p in loaded.items()}
    expected = {
        name: values[own_classes(models.CLASSES)] if "head." in name else values
        for name, values in load_file(V1 / "checkpoint.safetensors").items()
    }
    assert_close(loaded | dict(model.named_buffers()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_three(ranks):
    _resumes()
    ranks(3).run(_resumes)


def test_export_reads_that_checkpoint():
    model = nn.ModuleDict({"backbone": models.backbone(), "head": nn.Linear(4, models.CLASSES)})
    load_weights(model, [V1 / "checkpoint"])
    expected = load_file(V1 / "checkpoint.safetensors")
    assert_close(model.state_dict(), {k: expected[k] for k in model.state_dict()}, rtol=0, atol=0)


def _loads_its_own_rows():
    head = trainops.ShardedClassifier(models.FEATURES, models.CLASSES, bias=True)
    head.load_state_dict(torch.load(V1 / f"head_rank{dist.get_rank()}.pt"))
    expected = load_file(V1 / "checkpoint.safetensors")
    for name, parameter in head.named_parameters():
        assert torch.equal(parameter, expected[f"head.{name}"][own_classes(models.CLASSES)])
    with pytest.raises(ValueError, match="holds classes"):
        head.load_state_dict(torch.load(V1 / f"head_rank{1 - dist.get_rank()}.pt"))


def test_the_state_dicts_of_a_head(ranks):
    ranks(2).run(_loads_its_own_rows)


def assert_holds(loaded, stored):
    """`loaded` may have more fields."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(loaded[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(loaded, stored, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == stored


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("export_report.json", "6 folded, 0 kept"),
        ("fold_report.json", "6 folded, 0 kept"),
        ("parity_report.json", "Parity: passed"),
        ("plugins.engine.json", "batch 1:2:4"),
    ],
)
def test_reports_and_the_engine_record(name, says):
    report, stored = load_report(V1 / name), json.loads((V1 / name).read_text())
    assert stored.pop("version") == 1
    assert_holds(report.to_dict(), stored)
    assert says in str(report) and "<html" in report.to_html()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["marked.onnx", "plugins.onnx"])
def test_an_onnx_file_still_names_its_layers(name):
    plain, x = plain_model().eval(), models.images()
    report = verify(plain, V1 / name, x)
    assert report.passed and "5.downsample.1" in {layer.name for layer in report.layers}
    wrong = verify(with_wrong_variance(plain, "5.downsample.1"), V1 / name, x)
    assert wrong.first_divergence == "5.downsample.1"
    assert not any("by value" in note for note in wrong.notes)


def test_the_marked_file_computes_the_model():
    assert_computes(V1 / "marked.onnx", plain_model().eval(), models.images())


@builds_engines
@pytest.mark.slow
def test_plugin_nodes_still_build(tmp_path):
    source = shutil.copy(V1 / "loss.onnx", tmp_path)
    report = build_engine(source, tmp_path / "loss.engine")
    assert report.plugins == ["TrainopsBatchNorm", "TrainopsCrossEntropy"]
