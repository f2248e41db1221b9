import copy

import pytest
import timm.layers
import torch
import torchvision
from torch import nn

import trainops
from tests.export.engine.support import images, trained, with_wrong_variance, without_gpu
from tests.trt_plugins.support import runs_plugins
from trainops_export import ExportError, export, verify
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.runtimes._plugins import stored_statistics, visit_batch_norms

LAYERS = ["norms.0", "norms.1", "norms.2", "norms.3", "neck"]


def visits(model, x):
    found = {}
    visit_batch_norms(
        model, {"x": x}, lambda layer, x, own: found.update({layer: (x.clone(), own)})
    )
    return found


@pytest.mark.parametrize("captured", [False, True])
def test_each_batch_norm_is_seen_with_its_real_input(net, captured):
    x = images()
    found = visits(torch.export.export(net, (x,)) if captured else net, x)
    assert list(found) == LAYERS
    torch.testing.assert_close(found["norms.0"][0], net.convs[0](x))


def test_subclasses_are_seen_and_batch_statistics_are_not():
    model = nn.Sequential(
        trainops.SyncBN(3, activation="relu"),
        timm.layers.BatchNormAct2d(3),
        nn.BatchNorm2d(3, affine=False),
        nn.BatchNorm2d(3, track_running_stats=False),
    )
    assert list(visits(model, images())) == ["0", "1", "2"]


@pytest.mark.slow
def test_the_files_statistics_go_by_the_same_names(net, exported_as):
    stored = stored_statistics(load_onnx(exported_as(batch_norm="keep")))
    for layer, (_, own) in visits(net, images()).items():
        torch.testing.assert_close(stored[layer], own)


@pytest.mark.slow
@without_gpu
def test_without_a_gpu_it_says_what_is_missing(net, exported_as):
    with pytest.raises(ExportError, match=r"pip install|need a CUDA GPU"):
        verify(net, exported_as(), images(), backend="plugins")


class TestOnTheGpu:
    pytestmark = runs_plugins

    @pytest.mark.parametrize(
        ("batch_norm", "precision"),
        [("fold", "fp32"), ("keep", "fp16"), *(("plugin", p) for p in ("fp32", "fp16", "bf16"))],
    )
    def test_a_correct_file_passes(self, net, exported_as, batch_norm, precision):
        path = exported_as(batch_norm=batch_norm, precision=precision)
        report = verify(net, path, images(), backend="plugins")
        assert report.passed, report
        assert [layer.name for layer in report.layers] == LAYERS

    def test_a_wrong_statistic_in_a_resnet_is_caught_in_its_layer_alone(self, tmp_path):
        model, x = trained(torchvision.models.resnet18()), torch.randn(2, 3, 64, 64)
        path, layer = tmp_path / "resnet.onnx", "layer2.0.bn2"
        export(with_wrong_variance(model, layer), x, path, batch_norm="plugin", check=False)
        report = verify(model, path, x, backend="plugins")
        assert (report.passed, report.first_divergence) == (False, layer)
        assert [row.name for row in report.layers[:20] if not row.passed] == [layer]

    @pytest.mark.parametrize("batch_norm", ["fold", "plugin"])
    def test_a_wrong_epsilon_is_caught(self, net, exported_as, batch_norm):
        wrong = copy.deepcopy(net)
        wrong.norms[1].eps = 1e-5
        report = verify(wrong, exported_as(batch_norm=batch_norm), images(), backend="plugins")
        assert (report.passed, report.first_divergence) == (False, "norms.1")

    def test_a_model_without_batch_norm_does_not_pass_for_checked(self, tmp_path):
        model, x = nn.Linear(3, 3), torch.randn(2, 3)
        export(model, x, tmp_path / "a.onnx")
        with pytest.raises(ExportError, match="nothing to replay"):
            verify(model, tmp_path / "a.onnx", x, backend="plugins")
