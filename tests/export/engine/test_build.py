"""Real builds. TensorRT-RTX makes them without a GPU."""

import contextlib
import hashlib
import json
import re
import sys

import numpy as np
import onnx
import pytest
import torch
import torchvision

from tests.export.engine.support import builds_engines, images, only_rtx, trained, write_graph
from trainops_export import (
    ExportError,
    ParityError,
    ParityReport,
    add_validation_loss,
    build_engine,
    export,
    load_report,
)
from trainops_export.engine import _builder, _process
from trainops_export.engine._editions import import_edition, installed_editions
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.runtimes.tensorrt._backend import build_probed_engine

pytestmark = builds_engines


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_a_resnet_in_fp16_is_half_the_size(tmp_path):
    model, sizes = trained(torchvision.models.resnet18()), {}
    for precision in "fp32", "fp16":
        path = tmp_path / f"{precision}.onnx"
        export(model, torch.randn(2, 3, 64, 64), path, precision=precision, check=False)
        report = build_engine(path, tmp_path / "resnet.engine")
        assert report.precision == precision
        sizes[precision] = (tmp_path / "resnet.engine").stat().st_size
    assert sizes["fp32"] > 4 * sum(weight.numel() for weight in model.parameters()) * 0.99
    assert 0.45 < sizes["fp16"] / sizes["fp32"] < 0.55


def test_the_engine_is_a_plain_plan_and_its_record_describes_it(tmp_path, pooling):
    source, engine = pooling, tmp_path / "new" / "net.engine"
    ranges = {"height": "8:12:20", "width": 12}
    report = build_engine(
        source, engine, batch=(1, 2, 4), ranges=ranges, tf32=True, workspace_bytes=1 << 28
    )
    assert sorted(files(engine.parent)) == ["net.engine", "net.engine.json"]
    assert engine.read_bytes()[1:4] == b"trt"
    record = json.loads(engine.with_suffix(".engine.json").read_text())
    assert record["version"] == 1
    assert record["tensorrt_version"] == installed_editions()[record["tensorrt"]]
    assert (record["precision"], record["tf32"], record["plugins"]) == ("fp32", True, [])
    assert record["profile"] == {"batch": [1, 2, 4], "height": [8, 12, 20], "width": [12] * 3}
    assert record["onnx_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert (engine.parent / record["onnx"]).samefile(source)
    assert not report.passed
    assert "built, not run" in str(report)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.slow
def test_the_batch_norm_plugin_and_its_fields_reach_the_engine(built, precision):
    engine = built(batch_norm="plugin", precision=precision)
    record = load_report(f"{engine}.json")
    assert (record.plugins, record.precision) == (["TrainopsBatchNorm"], precision)
    assert not record.tf32
    assert not record.notes
    # Without a GPU the plan cannot be loaded, but each value follows its field's name there.
    for name, value in (b"epsilon", 1e-3), (b"epsilon", 1e-5), (b"slope", 0.2):
        pattern = name + b".{,100}" + re.escape(np.float32(value).tobytes())
        assert re.search(pattern, engine.read_bytes(), re.DOTALL)


@pytest.mark.slow
def test_the_loss_plugin_and_its_fields_reach_the_engine(tmp_path, exported_as):
    source, engine = tmp_path / "loss.onnx", tmp_path / "loss.engine"
    add_validation_loss(exported_as(), source, ignore_index=-1234567890, label_smoothing=0.123)
    report = build_engine(source, engine, batch=4)
    assert report.plugins == ["TrainopsCrossEntropy"]
    assert [str(report.inputs[1]), str(report.outputs[1])] == [
        "labels int64[batch]",
        "loss float32[batch]",
    ]
    for stored in np.int32(-1234567890), np.float32(0.123):
        assert stored.tobytes() in engine.read_bytes()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.slow
def test_probes_reach_the_engine(tmp_path, exported_as, built, precision):
    options = {"batch_norm": "plugin", "precision": precision}
    graph, record = load_onnx(exported_as(**options)), load_report(f"{built(**options)}.json")
    convs = [node.outputs[0].name for node in graph.graph if node.op_type == "Conv"]
    references = dict.fromkeys(convs, np.zeros((2, 8, 12, 12))) | {"output": np.zeros((2, 5))}
    references[convs[0]] = np.zeros((2, 9, 12, 12))
    path = tmp_path / "probed.engine"
    probed = build_probed_engine(graph, record, {"x": images(2).numpy()}, references, path)
    assert probed == [*convs[1:], "output"]
    report = load_report(f"{path}.json")
    assert "TrainopsParityProbe" in report.plugins
    assert [spec.name for spec in report.outputs] == ["output", *(f"{n}.figures" for n in probed)]


@pytest.mark.slow
def test_weights_in_a_side_file(tmp_path, exported_as):
    source = tmp_path / "net.onnx"
    onnx.save(onnx.load(exported_as()), source, save_as_external_data=True, location="weights")
    with pytest.raises(ExportError, match="would be overwritten"):
        build_engine(source, tmp_path / "weights")
    assert (
        build_engine(source, tmp_path / "net.engine").bytes > (tmp_path / "weights").stat().st_size
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[mystery] y = other.Unheard(x)", "Node 'mystery' .*Unheard"),
        ("[probe] y, f = trainops.TrainopsParityProbe<version = 2>(x, x)", "'probe'.*Upgrade"),
        ("[loss] y = trainops.TrainopsCrossEntropy(x, x)", r"'loss'.*INT64\|INT32"),
        ("y = Reshape(x, sizes)", "'sizes' decide a shape"),
        ("s = Constant<value_ints = [1, 4]>() [view] y = Reshape(x, s)", "view"),  # batch 1 only
    ],
)
def test_a_failed_build_says_why_and_changes_nothing(tmp_path, body, message):
    text = f"(float[n, 4] x, int64[2] sizes) => (float[a, b] y) {{{body}}}"
    source = write_graph(tmp_path / "bad.onnx", text)
    for name in "good.engine", "good.engine.json":
        (tmp_path / name).write_text("good")
    before = files(tmp_path)
    with pytest.raises(ExportError, match=message):
        build_engine(source, tmp_path / "good.engine")
    assert files(tmp_path) == before


@only_rtx
@pytest.mark.skipif(sys.platform != "linux", reason="the crash is that of the Linux wheel")
def test_a_crash_becomes_a_message(tmp_path, exported_as, monkeypatch):
    whole = _process._environment  # Without its library's link, the parser aborts on a plugin.
    monkeypatch.setattr(_process, "_environment", lambda *a: whole(*a) | {"LD_LIBRARY_PATH": ""})
    with pytest.raises(ExportError, match="builder crashed"):
        build_engine(exported_as(batch_norm="plugin"), tmp_path / "net.engine")
    assert not files(tmp_path)


def test_an_engine_that_cannot_be_run_never_replaces_one_that_passed(tmp_path, relu):
    def build(status, batch):
        verdict = ParityReport("", "", status)
        build_engine(relu, tmp_path / "e", batch=batch, check=lambda path: verdict)

    build("built, not run", 1)
    build("passed", 2)
    with pytest.raises(ExportError, match="has passed parity, and stays"):
        build("built, not run", 3)
    assert load_report(tmp_path / "e.json").profile == {"n": [2, 2, 2]}


@pytest.mark.parametrize("status", ["failed", "inconclusive"])
def test_an_engine_that_fails_its_check_is_not_written(tmp_path, relu, status):
    with pytest.raises(ParityError, match="was not written"):
        build_engine(relu, tmp_path / "e", check=lambda path: ParityReport("", "", status))
    assert list(files(tmp_path)) == [relu.name]


def test_progress_is_reported(tmp_path, exported_as, monkeypatch):
    fractions = []
    monkeypatch.setattr(_process, "step", lambda _: contextlib.nullcontext(fractions.append))
    build_engine(exported_as(), tmp_path / "net.engine")
    assert len(fractions) > 1
    assert 0 < min(fractions) <= max(fractions) <= 1


@only_rtx
def test_rtx_says_that_it_has_no_use_for_a_timing_cache(tmp_path, relu):
    report = build_engine(relu, tmp_path / "e", batch=2, timing_cache=tmp_path / "cache")
    assert "was not used" in report.notes[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_timing_cache_is_started_but_never_replaces_another_file(tmp_path, relu):
    trt = import_edition(next(iter(installed_editions())))
    config = trt.Builder(trt.Logger(trt.Logger.INTERNAL_ERROR)).create_builder_config()
    cache = _builder.attach_timing_cache(config, tmp_path / "new")
    assert bytes(config.get_timing_cache().serialize()) == bytes(cache.serialize())
    with pytest.raises(_builder.BuildError, match="no timing cache"):
        _builder.attach_timing_cache(config, relu)


@builds_engines
@pytest.mark.slow
def test_bf16_leaves_in_fp32_what_tensorrt_lacks(tmp_path):
    layers = torch.nn.Hardswish(), torch.nn.ConvTranspose2d(8, 8, 2), torch.nn.Mish()
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), *layers)
    paths = {"path": tmp_path / "m.onnx", "engine": tmp_path / "m.engine"}
    report = export(model, torch.randn(1, 3, 4, 4), precision="bf16", **paths)
    assert {"HardSwish", "ConvTranspose"} <= {node.op for node in report.kept_in_fp32}
    assert report.engine.precision == "bf16"


@only_rtx
@pytest.mark.slow
def test_turing_is_served_on_request_and_the_report_says_which(relu, tmp_path):
    assert "--turing adds Turing" in str(build_engine(relu, tmp_path / "later.engine"))
    assert "Turing and later" in str(build_engine(relu, tmp_path / "all.engine", turing=True))
