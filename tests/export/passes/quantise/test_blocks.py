"""The blocks of mobile networks, ConvNeXt and transformers, with every layer quantised."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.models import Composed, operators
from tests.export.quantised import File, error_of, every_layer, run
from trainops_export import export, quantize, verify

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
UNEVEN = torch.logspace(-1.2, 0.6, 24)


def quantised(tmp_path, model, x, target="onnxruntime", **more):
    """From an old exporter's file. The error on other samples, the kernels, and the report."""
    source, path, axes = tmp_path / "in.onnx", tmp_path / "out.onnx", {"x": {0: "n"}}
    options = {"dynamo": False, "opset_version": 19, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(model.eval(), (x[:2],), source, **options)
    report = quantize(source, path, x[:-16], **every_layer(target), **more)
    run(path, x[:2], optimised_to=tmp_path / "fused.onnx")
    if x.is_floating_point():
        error = error_of(path, model, x[-16:])
    else:
        expected = model.double()(x[-16:]).detach().numpy()
        error = np.linalg.norm(run(path, x[-16:]) - expected) / np.linalg.norm(expected)
    return error, operators(tmp_path / "fused.onnx"), report


@pytest.mark.parametrize(
    ("activation", "gate"),
    [(F.relu6, F.hardsigmoid), (F.hardswish, F.hardsigmoid), (F.silu, torch.sigmoid)],
)
def test_a_mobile_block_stays_in_integer_kernels(tmp_path, activation, gate):
    def forward(self, x):
        y = activation(self.depthwise(activation(self.expand(x))))
        y = y * gate(self.excite(activation(self.squeeze(y.mean((2, 3), keepdim=True)))))
        return self.last(x + self.project(y))

    torch.manual_seed(0)
    sizes = {"expand": (8, 24), "squeeze": (24, 8), "excite": (8, 24), "project": (24, 8)}
    layers = {name: nn.Conv2d(*size, 1) for name, size in (sizes | {"last": (8, 8)}).items()}
    model = Composed(forward, depthwise=nn.Conv2d(24, 24, 3, padding=1, groups=24), **layers)
    model.expand.weight.data *= 8 * UNEVEN.view(-1, 1, 1, 1)
    model.depthwise.weight.data /= UNEVEN.view(-1, 1, 1, 1)
    model.project.weight.data *= 4
    error, kernels, report = quantised(tmp_path, model, torch.randn(96, 8, 6, 6))
    floats = {"Conv", "FusedConv", "Clip", "Sigmoid", "HardSigmoid", "QuickGelu", "ReduceMean"}
    assert not floats & kernels.keys() and kernels["QuantizeLinear"] == 1
    assert report.quantisation.share == pytest.approx(1) and error < 0.05
    convs = File(tmp_path / "out.onnx").of_type("Conv")
    groups = {a.i for conv in convs for a in conv.attribute if a.name == "group"}
    assert 32 in groups and 24 not in groups

    # With the block in floats, nothing is left of the factors that evened out its channels.
    kept = "expand,depthwise,squeeze,excite,project"
    error, _, report = quantised(tmp_path, model, torch.randn(64, 8, 6, 6), keep_float=kept)
    assert error < 0.02 and report.passed
    assert operators(tmp_path / "out.onnx")["Mul"] == (1 if activation is F.relu6 else 4)


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_outlying_channels_after_a_layer_norm_and_a_gelu(tmp_path, target):
    def forward(self, x):
        y = self.norm(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.down(F.gelu(self.up(y)))

    torch.manual_seed(0)
    layers = {"norm": nn.LayerNorm(16), "up": nn.Conv2d(16, 24, 1), "down": nn.Conv2d(24, 16, 1)}
    model = Composed(forward, depthwise=nn.Conv2d(16, 16, 3, groups=16), **layers)
    model.norm.weight.data[0], model.norm.bias.data[1] = 60, 200
    model.up.weight.data[:, 0] /= 60
    model.up.bias.data -= 200 * model.up.weight.data[:, 1, 0, 0]
    model.up.weight.data[0] *= 80
    model.up.bias.data[0] *= 80
    model.down.weight.data[:, 0] /= 80
    error, kernels, _ = quantised(tmp_path, model, torch.randn(96, 16, 6, 6), target)
    assert error < 0.05 and "Erf" not in operators(tmp_path / "out.onnx")
    assert kernels["MatMulIntegerToFloat"] == (2 if target == "onnxruntime" else 0)


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_attention_and_an_embedding_table(tmp_path, target):
    def forward(self, tokens):
        q, k, v = self.qkv(self.table(tokens)).chunk(3, -1)
        return self.out((q @ k.transpose(1, 2) / 4).softmax(-1) @ v)

    torch.manual_seed(0)
    layers = {"table": nn.Embedding(2000, 32), "qkv": nn.Linear(32, 48), "out": nn.Linear(16, 4)}
    model = Composed(forward, **layers)
    model.table.weight.data[-1] *= 100  # which no sample has, and must not coarsen the other rows
    error, _, report = quantised(tmp_path, model, torch.randint(1999, (96, 8)), target)
    assert error < 0.05 and not any(layer.reason for layer in report.quantisation.layers)
    assert [layer.op for layer in report.quantisation.layers].count("MatMul") == 4
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert report.bytes < 0.4 * (tmp_path / "in.onnx").stat().st_size


def test_parity_allows_a_tables_rounding_and_no_more(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 4)), torch.randint(50, (48, 8))
    options = {"precision": "int8", "target": "onnxruntime", "allow_slower": True}
    report = export(model, x[:2], path := tmp_path / "m.onnx", data=x, **options)
    assert report.passed and not any(layer.reason for layer in report.quantisation.layers)
    wrong = File(path).scaled("0.weight.step", 1.1, tmp_path / "wrong.onnx")
    assert verify(model, wrong, x).first_divergence == "0"
