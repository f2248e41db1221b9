"""A quantised file is right in a session with no options, where ONNX Runtime rewrites it."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.export.models import operators, randomised
from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import error_of, patterns, pictures, run
from trainops_export import export, fold, quantize

pytestmark = pytest.mark.slow


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_every_pattern(quantised, precision):
    path, x = quantised(precision)[0], pictures(32, seed=3)
    assert distance(run(path, x), run(path, x, as_written=True)) < 0.02
    assert error_of(path, patterns(), x) < 0.15


@pytest.fixture
def large_bias(tmp_path):
    """Over the product of the two steps, the bias is far beyond fp16."""
    g = Graph("n", 16, 4, 4)
    y = g.op("Conv", "x", g.random.normal(0, 0.01, (16, 16, 1, 1)), np.linspace(-3, 3, 16))
    onnx.save(g.model(g.conv(g.op("Relu", y), 16, 16)), tmp_path / "in.onnx")
    return tmp_path / "in.onnx", g.random.normal(size=(32, 16, 4, 4)).astype("f")


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_large_bias_and_fold_mends_an_earlier_releases_file(large_bias, tmp_path, precision):
    (source, x), path = large_bias, tmp_path / "out.onnx"
    quantize(source, path, x, precision=precision)
    assert distance(run(path, x), run(source, x)) < 0.05

    file = onnx.load(path)
    for node in (node for node in file.graph.node if node.op_type == "Sum"):
        node.op_type = "Identity"
    onnx.save(file, path)
    assert fold(path, path).passed and distance(run(path, x), run(source, x)) < 0.05


def test_dense_layers_with_steps_in_fp32_do_not_overflow(tmp_path):
    g = Graph("n", 5, 32)
    y = g.op("MatMul", "x", g.random.uniform(0.9, 1, (32, 8)))
    onnx.save(g.model(y), source := tmp_path / "in.onnx")
    x = g.random.uniform(0, 1, (32, 5, 32)).astype("f")
    quantize(source, tmp_path / "out.onnx", x, float_precision="fp32", check=False)
    assert distance(run(tmp_path / "out.onnx", x), run(source, x)) < 0.01


def test_a_conv_that_is_left_in_floats_runs_in_floats(tmp_path):
    g = Graph("n", 4, 4, 4)
    y = g.op("ConvTranspose", g.conv("x", 4, 4), g.weight(4, 4, 1, 1), g.weight(4))
    onnx.save(g.model(g.conv(y, 4, 4)), tmp_path / "in.onnx")
    x, path = torch.randn(32, 4, 4, 4), tmp_path / "out.onnx"
    quantize(tmp_path / "in.onnx", path, x, target="onnxruntime")
    run(path, x, optimised_to=tmp_path / "fused.onnx")
    graph = onnx.load(tmp_path / "fused.onnx").graph
    (layer,) = (node for node in graph.node if node.op_type == "ConvTranspose")
    assert layer.input[1] in {tensor.name for tensor in graph.initializer}
    assert operators(tmp_path / "fused.onnx")["QLinearConv"]


@pytest.mark.parametrize(("activation", "shift"), [(nn.LeakyReLU, -4), (nn.ReLU, -50)])
def test_channels_that_are_always_negative(tmp_path, activation, shift):
    first = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), activation()]
    model = randomised(nn.Sequential(*first, nn.Conv2d(16, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1)))
    model[1].bias.data[: 1 if activation is nn.LeakyReLU else 16] = shift
    path, data = tmp_path / "m.onnx", torch.randn(48, 3, 8, 8)
    export(model, None, path, data=data, precision="int8", target="onnxruntime")
    assert error_of(path, model, torch.randn(16, 3, 8, 8)) < 0.03
