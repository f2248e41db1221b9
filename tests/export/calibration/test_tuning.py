"""Tuning a block against the float graph, on the CPU and on a GPU."""

from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import File
from trainops_export import export, quantize, verify
from trainops_export.calibration import _search
from trainops_export.calibration._harm import Harm
from trainops_export.calibration._quantiser import Quantiser
from trainops_export.calibration._tuning import tune
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.graph._specs import input_specs
from trainops_export.load._samples import open_samples
from trainops_export.passes.fold import fold_graph
from trainops_export.passes.quantise._grid import Scheme
from trainops_export.runtimes._onnxruntime import run_session, session_of


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tuning_lowers_the_error_on_other_samples(tmp_path, monkeypatch, place):
    """A tanh hides the large values, on which the squared error spends the range."""
    if place == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    g, random = Graph("n", 8, 6, 6), np.random.default_rng(0)
    weights = np.eye(8).reshape(8, 8, 1, 1) * 2, random.normal(size=(8, 8, 1, 1))
    y = g.op("Conv", g.op("Tanh", g.op("Conv", "x", weights[0])), weights[1])
    onnx.save(g.model(y), tmp_path / "m.onnx")
    fold_graph(model := load_onnx(tmp_path / "m.onnx"), "")
    x = random.normal(size=(128, 8, 6, 6)) * random.choice([1, 30], (128, 8, 6, 6), p=[0.9, 0.1])
    samples = open_samples(x[:64].astype("f"), input_specs(model))
    quantiser = Quantiser(model, samples, Scheme("int8", "onnxruntime"), "fp32")
    unseen, first, last = map(torch.tensor, (x[64:], *weights))
    expected = torch.conv2d(torch.conv2d(unseen, first).tanh(), last).numpy()

    def error():
        session = session_of(quantiser.build(quantiser.layers)[0], optimised=True)
        return np.std(run_session(session, {"x": x[64:].astype("f")})[y] - expected)

    before, harm = error(), Harm(quantiser, quantiser.layers, samples)
    assert tune(quantiser, quantiser.layers, samples, harm) == 1
    assert quantiser.graph.device.type == place and error() < 0.7 * before
    for weight in quantiser.rounding(quantiser.layers).weights.values():
        ordered = np.sort(weight.codes.reshape(8, -1).astype(int))
        assert max(ordered[:, -2:].sum(1).max(), -ordered[:, :2].sum(1).min()) <= 128


@pytest.mark.slow
def test_a_block_loses_its_tuning_once_a_layer_returns_to_floats(tmp_path, monkeypatch):
    """The other layer would go on making up for an error that is no longer made."""
    g, random = Graph("n", 8, 4, 4), np.random.default_rng(0)
    first = np.tile(np.eye(8), (4, 1))[..., None, None] * random.uniform(1, 3, (32, 1, 1, 1))
    y = g.op("Conv", g.op("Sigmoid", g.op("Conv", "x", first)), random.normal(size=(8, 32, 1, 1)))
    onnx.save(g.model(y), source := tmp_path / "m.onnx")
    x = random.normal(size=(96, 8, 4, 4)) * random.choice([1, 60], (96, 8, 4, 4), p=[0.9, 0.1])
    options = {"target": "onnxruntime", "allow_slower": True}
    improved = []
    monkeypatch.setattr(_search, "tune", lambda *given: improved.append(tune(*given)) or 1)
    report = quantize(source, tmp_path / "tuned.onnx", x.astype("f"), **options)
    assert report.passed and improved == [1] and report.quantisation.tuned_blocks == 0
    assert 0 < report.quantisation.share < 1 and len(report.parity.layers) == 2
    monkeypatch.setattr(_search, "tune", lambda *given: 0)
    quantize(source, tmp_path / "plain.onnx", x.astype("f"), **options)
    tuned, plain = (File(tmp_path / name).tensors for name in ("tuned.onnx", "plain.onnx"))
    assert tuned == plain


@pytest.mark.slow
def test_a_fault_inside_a_tuned_block_fails_in_that_block(tmp_path):
    """Its layers make up for each other, so parity judges them together, by the last one's name."""
    torch.manual_seed(0)
    first, random = nn.Conv2d(8, 32, 1, bias=False), np.random.default_rng(0)
    first.weight.data = (torch.eye(8).repeat(4, 1) * (1 + 2 * torch.rand(32, 1)))[..., None, None]
    block = nn.Sequential(
        first, nn.Sigmoid(), nn.Conv2d(32, 16, 1), nn.Conv2d(16, 16, 1), nn.ReLU()
    )
    model = nn.Sequential(OrderedDict(block=block, head=nn.Conv2d(16, 8, 1))).eval()
    x = random.normal(size=(96, 8, 4, 4)) * random.choice([1, 60], (96, 8, 4, 4), p=[0.9, 0.1])
    x, path = x.astype("f"), tmp_path / "int8.onnx"
    options = {"precision": "int8", "target": "onnxruntime", "allow_slower": True}
    report = export(model, None, path, data=x, **options)
    assert report.passed and report.quantisation.tuned_blocks == 1
    assert [layer.name for layer in report.parity.layers] == ["block.4", "head"]

    file = File(path)
    file.scaled(file.source(file.named("block.2/Conv"), 1).input[1], 3, path)
    parity = verify(model, path, x[:16])
    assert (parity.status, parity.first_divergence) == ("failed", "block.4")
    assert [layer.passed for layer in parity.layers] == [False, True]
