import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn

from tests.export.models import Composed, small_net
from tests.export.passes.fold.graphs import Graph
from trainops_export import ExportError, ParityError, assert_parity, export, fold, verify

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_a_correct_file_passes_layer_by_layer(exported):
    report = assert_parity(small_net(), exported[0], IMAGES)
    assert report.first_divergence is None
    assert report.reference == "PyTorch float64"
    assert [layer.name for layer in report.layers][:4] == ["bn1", "act1", "bn2", "act2"]


def wrong_eps(model):
    model.bn1.eps = model.bn2.eps = 1e-3


def stale_statistics(model):
    model.bn2.running_mean *= 0.9


def one_variance(model):
    model.bn2.running_var[3] *= 1.02


def one_weight(model):
    model.head.weight.data[0] += 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "layer"),
    [(wrong_eps, "bn1"), (stale_statistics, "bn2"), (one_variance, "bn2"), (one_weight, "head")],
)
def test_a_fault_fails_and_is_placed(exported, fault, layer):
    model = small_net()
    fault(model)
    report = verify(model, exported[0], IMAGES)
    assert (report.passed, report.first_divergence) == (False, layer)
    with pytest.raises(AssertionError, match=f"the first that differs is {layer}"):
        assert_parity(model, exported[0], IMAGES)


def test_the_users_tolerance_decides(exported):
    model = small_net()
    assert not verify(model, exported[0], IMAGES, tolerance=1e-12).passed
    one_variance(model)
    assert verify(model, exported[0], IMAGES, tolerance=0.02).passed


@pytest.mark.slow
def test_a_fault_that_the_inputs_hide_from_the_output_still_fails(tmp_path):
    model = small_net()
    model.bn2.bias.data[3] = -9  # the ReLU after it never opens
    export(model, IMAGES, tmp_path / "m.onnx")
    model.bn2.running_var[3] *= 1.02
    report = verify(model, tmp_path / "m.onnx", IMAGES)
    assert report.outputs[0].passed and report.first_divergence == "bn2"


@pytest.mark.slow
def test_layers_stay_right_through_a_later_fold_and_modules_called_twice(tmp_path):
    def forward(self, x):
        return self.conv(self.bn(self.act(self.act(self.twice(self.twice(x))))))

    layers = {"twice": nn.Conv2d(3, 3, 1), "bn": nn.BatchNorm2d(3), "conv": nn.Conv2d(3, 3, 1)}
    model, path = Composed(forward, act=nn.Tanh(), **layers), tmp_path / "m.onnx"
    export(model, IMAGES, path, batch_norm="keep")
    assert fold(path, path).folded[0].name == "bn"
    names = [layer.name for layer in assert_parity(model, path, IMAGES).layers]
    assert names == ["twice", "twice", "act", "act", "conv"]
    model.bn.running_var *= 2
    last = verify(model, path, IMAGES).layers[-1]
    assert (last.passed, last.folded) == (False, ["bn"])


@pytest.mark.parametrize(
    ("in_torch", "in_file", "problem"),
    [
        (lambda x: x[:, 0], "Identity", "shape [2, 1], expected [2]"),
        (lambda x: x.abs().sqrt(), "Sqrt", "holds NaN"),
        (lambda x: x.sqrt(), "Sqrt", "the reference itself holds NaN"),
        (lambda x: (x, x + 1), "Identity", "missing"),
        (lambda x: x.long(), "Identity", "type float32, expected int64"),
    ],
)
def test_nothing_is_broadcast_and_nan_never_passes(tmp_path, in_torch, in_file, problem):
    g = Graph("n", 1)
    onnx.save(g.model(g.op(in_file, "x")), tmp_path / "m.onnx")
    model = Composed(lambda s, x: in_torch(x))
    report = verify(model, tmp_path / "m.onnx", torch.tensor([[1.0], [-1.0]]), tolerance=1e9)
    assert not report.passed
    assert report.outputs[-1].problem == problem
    assert problem in report.to_json()


def test_a_file_that_works_only_at_the_examples_batch_size_fails(tmp_path):
    g = Graph("n", 4)
    onnx.save(g.model(g.op("Reshape", "x", [1, 4])), tmp_path / "m.onnx")
    report = verify(nn.Flatten(), tmp_path / "m.onnx", torch.randn(1, 4))
    assert not report.passed
    assert "fails on the input 3x4" in report.notes[0]


def test_a_file_that_mixes_samples_fails_on_an_example_of_one(tmp_path):
    g = Graph("n", 4)
    mean = g.op("Expand", g.op("ReduceMean", "x", [0]), g.op("Shape", "x"))
    onnx.save(g.model(mean), tmp_path / "m.onnx")
    assert not verify(nn.Flatten(), tmp_path / "m.onnx", torch.randn(1, 4)).passed


@pytest.mark.parametrize(("fault", "layer"), [(wrong_eps, "bn1"), (stale_statistics, "bn2")])
@pytest.mark.slow
def test_another_exporters_file(tmp_path, fault, layer):
    model, path = small_net(), tmp_path / "m.onnx"
    torch.onnx.export(model, (IMAGES,), path, verbose=False)
    assert verify(model, path).passed
    fault(model)
    assert verify(model, path).first_divergence == layer


@pytest.mark.slow
def test_a_model_that_cannot_run_in_float64_is_its_own_reference(tmp_path):
    model = Composed(lambda s, x: s.net(x.float()), net=small_net())
    report = export(model, IMAGES, tmp_path / "m.onnx").parity
    assert report.passed and report.reference == "PyTorch float32"
    assert "In float64 it fails" in report.notes[0]


def test_top1_agreement_counts_every_sample(exported):
    model, other = small_net(), small_net()
    other.load_state_dict(model.state_dict())
    other.head.weight.data[:] = other.head.weight.data + 0.2 * torch.randn(5, 8)
    data = 9 * torch.randn(50, 3, 1, 1) + torch.randn(50, 3, 8, 8)
    agreeing = (model(data).argmax(1) == other(data).argmax(1)).double().mean().item()
    report = verify(other, exported[0], data)
    assert 0 < agreeing < 1
    assert (report.samples, report.outputs[0].top1_agreement) == (50, pytest.approx(agreeing))


def test_marks_from_a_newer_release_are_refused(exported, tmp_path):
    model = onnx.load(exported[0])
    entry = next(entry for entry in model.metadata_props if entry.key == "trainops.layers")
    entry.value = entry.value.replace('"version": 1', '"version": 3')
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="newer trainops"):
        verify(small_net(), tmp_path / "m.onnx")


@pytest.mark.slow
def test_a_deep_model_passes_where_a_fixed_tolerance_fails_yet_a_fault_does_not(tmp_path):
    model, path = timm.create_model("resnetv2_50d", zero_init_last=False), tmp_path / "m.onnx"
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 64, 64))
    x = torch.randn(1, 3, 64, 64)
    report = export(model, x, path)
    assert report.passed and report.parity.outputs[0].error > 1e-5
    assert len(report.folding.kept) <= 17
    model.stages[2].blocks[1].norm2.running_var[7] *= 1.02
    assert verify(model, path, x).first_divergence == "stages.2.blocks.1.norm2"


@pytest.mark.slow
def test_pretrained_resnet18_passes_in_fp16(tmp_path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    report = export(model, torch.randn(1, 3, 96, 96), tmp_path / "m.onnx", precision="fp16")
    assert report.passed and 1e-5 < report.parity.outputs[0].error < 1e-2
    assert np.isclose((tmp_path / "m.onnx").stat().st_size, 11.7e6 * 2, rtol=0.02)
    with pytest.raises(ParityError):
        assert_parity(model, tmp_path / "m.onnx", tolerance=1e-5)


def test_a_model_whose_layers_have_other_names(exported):
    model = nn.Sequential(small_net())
    assert "other layers" in assert_parity(model, exported[0], IMAGES).notes[0]
    stale_statistics(model[0])
    assert verify(model, exported[0], IMAGES).first_divergence == "0.bn2"
