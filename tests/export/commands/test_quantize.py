"""The whole command, and what parity means for its result."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from typer.testing import CliRunner

from tests.export.models import Composed, operators, small_net, write_classes
from tests.export.quantised import File, patterns, pictures, run
from trainops_export import ExportError, TensorSpec, export, load_report, quantize, verify
from trainops_export.cli import app
from trainops_export.parity import _rounded
from trainops_export.parity._yardstick import Yardstick

X = pictures(8, seed=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [("int8", "tensorrt"), ("int8", "onnxruntime"), ("fp8", "tensorrt")]
)
def test_each_fault_fails_in_its_own_layer_alone(quantised, tmp_path, kind):
    path, faulty = quantised(*kind)[0], tmp_path / "faulty.onnx"

    def failing(model, path):
        return [layer.name for layer in verify(model, path, X).layers if not layer.passed]

    assert verify(patterns(), path, pictures(16)).passed
    stale = patterns()
    stale.second[1].running_mean[3] += stale.second[1].running_var[3].sqrt()
    assert failing(stale, path) == ["second.1"]
    for index, factor in (0, 2), (0, 0.5), (1, 1.5):  # the input's step, and the weight's
        file = File(path)
        file.scaled(file.source(file.named("last.0/Conv"), index).input[1], factor, faulty)
        assert failing(patterns(), faulty) == ["last.1"]


@pytest.mark.slow
def test_one_lucky_draw_of_the_noise_fails_no_right_layer(quantised, monkeypatch):
    noisy = _rounded._noisy

    def lucky(model, seed=0):
        is_cut = any(value.name.endswith(".given") for value in model.graph.inputs)
        return _rounded._plain(model) if is_cut and not seed else noisy(model, seed)

    monkeypatch.setattr(_rounded, "_noisy", lucky)
    report = verify(patterns(), quantised()[0], X)
    assert report.passed and report.layers


@pytest.mark.slow
def test_marks_get_a_new_version_only_where_they_are_rescaled(quantised, float_patterns):
    def version(path):
        entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        return json.loads(entries["trainops.layers"])["version"]

    assert (version(float_patterns), version(quantised()[0])) == (1, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_from_pictures_by_either_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "pictures", list("abcde"), 8)
    data = "--data pictures --mean 0.5 --std 0.25"
    model = f"export tests.export.models:small_net --input 1x3x8x8 {data}"
    torch.onnx.export(small_net(), (X,), "other.onnx", dynamo=False, opset_version=13)
    for line in f"{model} --precision int8", f"quantize other.onnx {data} --target onnxruntime":
        result = CliRunner().invoke(app, f"{line} -o q.onnx --report r.json".split())
        assert result.exit_code == 0, result.output
        report = load_report("r.json")
        assert report.quantisation.share == pytest.approx(1) and report.parity.layers
        assert report.parity.accuracy.samples == 40 and "Harm:" in result.stdout
        assert report.bytes == (tmp_path / "q.onnx").stat().st_size
        assert operators("q.onnx")["QuantizeLinear"] >= 3


@pytest.mark.slow
def test_dense_layers_on_sequences_of_any_length(tmp_path):
    def forward(self, x):
        return self.out((x + self.down(self.up(x).relu())).mean(1))

    layers = {"up": nn.Linear(8, 16), "down": nn.Linear(16, 8), "out": nn.Linear(8, 4)}
    model, options = (
        Composed(forward, **layers),
        {"data": torch.randn(64, 5, 8), "dynamic": ["1=length"]},
    )
    report = export(model, None, tmp_path / "m.onnx", precision="int8", cast_io=True, **options)
    assert [layer.op for layer in report.quantisation.layers if not layer.reason].count(
        "MatMul"
    ) == 2
    assert report.inputs[0].dtype == "float16" and report.passed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trained_quantisation_is_kept_and_folded_around(tmp_path):
    def fake(observer, **options):
        return ao.FakeQuantize(observer, -128, 127, dtype=torch.qint8, **options)

    def forward(self, x):
        return self.bn(torch.conv2d(self.of_input(x), self.of_weight(self.conv.weight))).relu()

    of_input = fake(ao.MovingAverageMinMaxObserver, qscheme=torch.per_tensor_symmetric)
    of_weight = fake(ao.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_symmetric)
    layers = {"conv": nn.Conv2d(3, 8, 3, bias=False), "bn": nn.BatchNorm2d(8)}
    model, path = (
        Composed(forward, of_input=of_input, of_weight=of_weight, **layers),
        tmp_path / "m.onnx",
    )
    model.conv.weight.data.abs_()
    model.bn.weight.data[2] *= -1
    model(pictures(64))
    model.apply(ao.disable_observer)
    report = export(model, X, path, precision="int8")
    assert report.passed and report.quantisation is None and "were kept" in str(report)
    assert [fate.name for fate in report.folding.folded] == ["bn"]
    file = File(path)
    assert file.array(file.of_type("QuantizeLinear")[0].input[1]) == of_input.scale.item()
    np.testing.assert_allclose(run(path, X), model(X).detach(), atol=1e-5)
    assert quantize(path, tmp_path / "again.onnx", X).passed
    model.bn.running_mean[1] -= 1
    assert verify(model, path, X).first_divergence == "bn"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs real data"),
        ({"data": [TensorSpec("x", "float32", [1, 3, 8, 8])]}, "needs real data"),
        ({"precision": "fp8", "target": "onnxruntime"}, "take int8"),
        ({"precision": "fp16", "max_drop": 1}, "need --precision int8"),
        ({"max_drop": 0}, "above 0"),
        ({"batch_norm": "plugin"}, "plugins"),
    ],
)
def test_what_cannot_be_quantised_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(ExportError, match=message):
        export(small_net(), X, tmp_path / "m.onnx", **{"precision": "int8", "data": X} | options)


def test_a_lucky_look_at_one_class_fails_no_right_detector():
    rows = np.tile([640, 0.01, 0.05], (64, 1))  # a box and two scores
    yardstick = Yardstick(rows, fine=False)
    yardstick.add_noise(rows + np.array([20, 0.001, 0.03]))

    def error(change):
        differences = yardstick.differences(rows + np.array([20, change, 0]))
        return yardstick.error(differences, 640, 0.125, 4, clips=True)

    assert error(0.05) < 0.125 < error(0.98)
