"""Each means of keeping the accuracy, against what the plain way would give."""

import numpy as np
import onnx
import pytest
import torch

from benchmarks.int8_peers import by_onnxruntime
from tests.export.models import assert_computes
from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import (
    File,
    error_of,
    every_layer,
    patterns,
    pictures,
    quantised_graph,
    run,
)
from trainops_export import TensorSpec, quantize
from trainops_export.calibration._balance import Balance
from trainops_export.calibration._budget import split_for
from trainops_export.calibration._observe import observe
from trainops_export.graph._onnx_file import load_onnx, save_onnx
from trainops_export.graph._specs import input_specs
from trainops_export.load._samples import open_samples
from trainops_export.passes.quantise._equalise import divide, stretches
from trainops_export.passes.quantise._forms import choose_forms
from trainops_export.passes.quantise._grid import Scheme

RANDOM = np.random.default_rng(0)


def calibrating(x):
    """The indices of the samples that the default budget does not hold out."""
    return split_for(
        open_samples(x, [TensorSpec("x", "float32", ["n", *x.shape[1:]])]), None, None
    )[0].order


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_unseen_samples_fare_better_than_with_onnxruntimes_quantiser(
    quantised, float_patterns, tmp_path, target
):
    by_onnxruntime(
        float_patterns, tmp_path / "peer.onnx", pictures(128).numpy(), target == "tensorrt"
    )
    paths, x = (quantised("int8", target)[0], tmp_path / "peer.onnx"), pictures(200, seed=1)
    ours, peers = (error_of(path, patterns(), x) for path in paths)
    assert ours < peers / 3


@pytest.mark.slow
def test_fp8_is_as_close_as_torchs_own_rounding(quantised):
    def rounded(x):
        step = x.abs().max() / 448
        return (x / step).to(torch.float8_e4m3fn).float() * step

    (path, report), model, x = quantised("fp8"), patterns(), pictures(200, seed=1)
    for name in (layer.name for layer in report.quantisation.layers if not layer.reason):
        layer = model.get_submodule(name)
        layer.weight.data = rounded(layer.weight.data)
        layer.register_forward_pre_hook(lambda layer, args: rounded(args[0]))
    expected = patterns()(x)
    assert error_of(path, patterns(), x) < 1.1 * (model(x) - expected).norm() / expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_any_factors_keep_the_function(float_patterns, tmp_path, target):
    choose_forms(model := load_onnx(float_patterns), scheme := Scheme("int8", target))
    found = list(stretches(model, scheme.for_cpu))
    assert any(len(s.writers) == 2 for s in found)
    assert any(s.gates if scheme.for_cpu else s.after_smooth for s in found)
    for stretch in found:
        divide(stretch, RANDOM.uniform(0.1, 10, stretch.values[0].shape[1]))
    save_onnx(model, tmp_path / "m.onnx")
    assert_computes(tmp_path / "m.onnx", patterns(), pictures(8), tolerance=1e-4)


@pytest.mark.slow
def test_equalising_saves_uneven_channels(quantised, float_patterns, tmp_path, monkeypatch):
    paths, x = (quantised()[0], tmp_path / "uneven.onnx"), pictures(200, seed=1)
    monkeypatch.setattr(Balance, "_best_factors", lambda *arguments: None)
    quantize(float_patterns, tmp_path / "uneven.onnx", pictures(128), check=False, **every_layer())
    even, uneven = (error_of(path, patterns(), x) for path in paths)
    assert even < uneven / 3


@pytest.mark.slow
def test_a_range_follows_the_error_and_not_the_largest_value(tmp_path):
    g, x = Graph("n", 1, 40, 40), RANDOM.laplace(size=(360, 1, 40, 40)).astype(np.float32)
    x[calibrating(x)[0], 0, 0, 0] = 30
    _, path, _ = quantised_graph(tmp_path, g, g.conv("x", 1, 2), x, precision="int8", check=False)
    file, x = File(path), x[calibrating(x)]
    step = file.array(file.of_type("QuantizeLinear")[0].input[1])

    def error(step):
        return np.square(np.clip(np.rint(x / step), -128, 127) * step - x).mean()

    assert 127 * step > np.sort(np.abs(x), None)[-2] and error(step) < error(30 / 127) / 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_the_bias_takes_up_the_mean_error_beside_padding_too(tmp_path, target):
    g, x = Graph("n", 32, 2, 2), (5 + RANDOM.normal(size=(256, 32, 2, 2))).astype(np.float32)
    y = g.conv("x", 32, 16, (3, 3), pads=[1] * 4)
    source, path, _ = quantised_graph(tmp_path, g, y, x, target=target)
    file = File(path)
    codes, steps = map(file.array, file.source(file.of_type("Conv")[0], 1).input[:2])
    exact = onnx.numpy_helper.to_array(g.initializers[0])
    plain = torch.conv2d(
        torch.tensor(x), torch.tensor(codes * steps[:, None, None, None] - exact), padding=1
    )
    shift = (run(path, x) - run(source, x)).mean((0, 2, 3))
    assert np.abs(shift).max() < 0.1 * plain.mean((0, 2, 3)).abs().max()


@pytest.mark.slow
def test_what_calibration_keeps_does_not_grow_with_the_samples(tmp_path):
    g = Graph("n", 4, 128, 128)
    onnx.save(g.model(g.conv("x", 4, 1)), tmp_path / "m.onnx")
    model, kept = load_onnx(tmp_path / "m.onnx"), []
    for count in 16, 160:
        samples = open_samples(
            torch.randn(1, 4, 128, 128).expand(count, -1, -1, -1), input_specs(model)
        )
        kept += [seen.rows.size for seen in observe(model, model.graph.inputs, samples).values()]
    assert kept[1] < 1.01 * kept[0] < 16 * 4 * 128 * 128


@pytest.mark.slow
def test_later_weights_make_up_for_the_rounding_of_earlier_ones(tmp_path):
    smooth = torch.nn.functional.interpolate(torch.randn(96, 3, 3, 3), (8, 8), mode="bilinear")
    x = torch.conv2d(smooth, torch.randn(24, 3, 1, 1)) + 0.05 * torch.randn(96, 24, 8, 8)
    g = Graph("n", 24, 8, 8)
    file = File(quantised_graph(tmp_path, g, g.conv("x", 24, 16, (3, 3)), x[:64])[1])
    codes, steps = map(file.array, file.source(file.of_type("Conv")[0], 1).input[:2])
    exact = onnx.numpy_helper.to_array(g.initializers[0]) / steps[:, None, None, None]
    ours, plain = (torch.conv2d(x[64:], torch.tensor(w - exact)) for w in (codes, exact.round()))
    assert ours.std() < plain.std() / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tail", "gain", "least", "most"),
    [(0.5, 0.01, 2, 12), (0.5, 100, 0.8, 1.5), (0, 0.01, 0.8, 1.2)],
)
def test_a_heavy_tail_gets_room_where_that_does_little_harm(tmp_path, tail, gain, least, most):
    sizes = (np.arange(1, 65) / 65).reshape(-1, 1, 1, 1) ** -tail
    x = (sizes * np.random.default_rng(0).uniform(-1, 1, (64, 2, 8, 8))).astype(np.float32)
    g = Graph("n", 2, 8, 8)
    y = g.op("Add", g.op("Mul", g.conv(g.op("Neg", "x"), 2, 2), float(gain)), "x")
    file = File(quantised_graph(tmp_path, g, y, x, check=False)[1])
    step = file.array(file.of_type("QuantizeLinear")[0].input[1])
    assert least < 127 * step / np.abs(x[calibrating(x)]).max() < most


@pytest.mark.slow
def test_a_summand_spends_no_codes_on_what_the_relu_removes(tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (256, 4, 8, 8)).astype(np.float32)
    g, identity = Graph("n", 4, 8, 8), np.eye(4).reshape(4, 4, 1, 1)
    branch = g.op("Conv", g.op("Relu", g.op("Conv", "x", identity)), -60 * identity, np.ones(4))
    y = g.op("Relu", g.op("Add", branch, "x"))
    _, path, _ = quantised_graph(tmp_path, g, g.conv(y, 4, 4), x, target="onnxruntime")
    file = File(path)
    (rounding,) = file.readers[file.of_type("Conv")[1].output[0]]
    assert 255 * file.array(rounding.input[1]) < 4  # it spans 60, but only -1 to 1 matters
