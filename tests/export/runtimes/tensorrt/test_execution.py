"""Whole engines at work: `make test-engines`."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.export.engine.support import builds_engines, images, with_wrong_variance
from tests.export.quantised import patterns, pictures
from trainops_export import Engine, add_validation_loss, build_engine, export, profile, verify
from trainops_export.engine._editions import installed_editions

pytestmark = [pytest.mark.engine, builds_engines, pytest.mark.usefixtures("runs_engines")]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("batch_norm", ["fold", "keep", "plugin"])
def test_an_engine_passes_in_every_layer(net, built, batch_norm, precision):
    engine = built(batch_norm=batch_norm, precision=precision)
    report = verify(net, engine, images(20), backend="tensorrt")
    assert report.passed, report
    assert report.layers, report


def test_the_probes_name_the_first_layer_that_differs(net, built):
    wrong = with_wrong_variance(net, "norms.1")
    report = verify(wrong, built(batch_norm="keep"), images(), backend="tensorrt")
    assert report.first_divergence == "norms.1"


def test_export_runs_the_engine_that_it_builds(net, tmp_path):
    report = export(net, images(), tmp_path / "net.onnx", engine=tmp_path / "net.engine")
    assert report.engine.passed


@pytest.mark.parametrize("has_record", [True, False])
def test_any_layout_type_device_and_batch_gives_the_models_output(net, built, tmp_path, has_record):
    path = built() if has_record else shutil.copy(built(), tmp_path)
    x = images(16)
    inputs = [x, x[:1], x.to(memory_format=torch.channels_last).cuda(), x.double().numpy()]
    with Engine(path) as engine:
        outputs = [engine(given)["output"] for given in inputs]
    for output in outputs:
        torch.testing.assert_close(output, net(x)[: len(output)], rtol=1e-4, atol=1e-5)
    assert verify(net, path, x).passed


def test_the_validation_loss_is_the_training_loss(net, exported_as, tmp_path):
    add_validation_loss(exported_as(), tmp_path / "loss.onnx", label_smoothing=0.1)
    build_engine(tmp_path / "loss.onnx", tmp_path / "loss.engine")
    x, labels = images(), torch.tensor([0, 4, -100, 2])
    with Engine(tmp_path / "loss.engine") as engine:
        loss = engine(x, labels=labels)["loss"]
    expected = F.cross_entropy(net(x), labels, label_smoothing=0.1, reduction="none")
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif("tensorrt" not in installed_editions(), reason="tensorrt-rtx has no such cache")
def test_a_timing_cache_is_written_and_read_again(exported_as, tmp_path):
    for _ in range(2):
        build_engine(exported_as(), tmp_path / "net.engine", timing_cache=tmp_path / "cache")
        assert (tmp_path / "cache").stat().st_size


def test_a_call_after_one_in_inference_mode(net, built):
    x = images(3)
    with Engine(built()) as engine:
        with torch.inference_mode():
            engine(x[:1])
        torch.testing.assert_close(engine(x)["output"], net(x), rtol=1e-4, atol=1e-5)


def test_an_engine_is_profiled(built):
    (result,) = profile(built(), batch=[1, 16], seconds=0.05).artifacts
    assert all(t.upload_ms > 0 and t.compute_ms > 0 and t.download_ms > 0 for t in result.timings)
    assert any(layer.name.startswith("convs.") for layer in result.layers)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_quantised_engine_passes(quantised, tmp_path, precision):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs Ada or later")
    build_engine(quantised(precision)[0], tmp_path / "net.engine", allow_larger=True)
    report = verify(patterns(), tmp_path / "net.engine", pictures(64, seed=1))
    assert report.passed and report.precision == precision, report
