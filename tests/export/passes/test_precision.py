import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, numpy_helper
from torch import nn

from tests.export.models import Composed, assert_computes, operators, run_file, small_net
from trainops_export import export, verify

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def weight_types(path):
    """For each layer with a weight, its type. Also checks the file, and that it is all finite."""
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert all(np.isfinite(numpy_helper.to_array(t)).all() for t in graph.initializer)
    layers = [n for n in graph.node if n.op_type in ("Conv", "Gemm", "BatchNormalization")]
    return {node.name.split("/")[0]: types[node.input[1]] for node in layers}


@pytest.mark.parametrize("cast_io", [False, True])
@pytest.mark.parametrize(
    ("precision", "kind", "name"),
    [("fp16", TensorProto.FLOAT16, "float16"), ("bf16", TensorProto.BFLOAT16, "bfloat16")],
)
@pytest.mark.slow
def test_the_precision_is_in_the_graph(path, precision, kind, name, cast_io):
    model = small_net()
    report = export(model, IMAGES, path, precision=precision, cast_io=cast_io)
    assert report.passed and not report.kept_in_fp32
    assert set(weight_types(path).values()) == {kind}
    assert operators(path)["Cast"] == (0 if cast_io else 2)
    interface = [(spec.name, spec.dtype) for spec in report.inputs + report.outputs]
    assert interface == [(end, name if cast_io else "float32") for end in ("input", "output")]
    assert report.parity.outputs[0].error > 1e-5  # so it really was rounded

    model.bn1.running_mean += 1
    assert verify(model, path, IMAGES).first_divergence == "bn1"


@pytest.mark.slow
def test_a_running_variance_beyond_fp16_keeps_its_node_in_fp32(path):
    model = small_net()
    model.bn2.running_var[3] = 1.9e5
    report = export(model, IMAGES, path, precision="fp16", batch_norm="keep")
    assert [name for name, kind in weight_types(path).items() if kind == TensorProto.FLOAT] == [
        "bn2"
    ]
    assert [node.name for node in report.kept_in_fp32] == ["bn2"]
    assert "bn2.running_var reaches 1.9e+05" in str(report)
    assert_computes(path, model, IMAGES, tolerance=5e-3)


@pytest.mark.slow
def test_a_folded_weight_beyond_fp16_keeps_its_conv_in_fp32(path):
    model, faint = small_net(), IMAGES * 1e-3
    model.conv1.weight.data *= 3000
    model.bn1.running_var[0], model.bn1.running_mean[0] = 0, 0
    report = export(model, faint, path, precision="fp16", data=faint)
    assert [name for name, kind in weight_types(path).items() if kind == TensorProto.FLOAT] == [
        "conv1"
    ]
    assert "conv1.weight reaches" in report.kept_in_fp32[0].reason
    assert_computes(path, model, faint, tolerance=5e-3)


@pytest.mark.slow
def test_activations_are_measured_on_the_data(path):
    model = Composed(lambda s, x: s.fc(x).square().sum(1).sqrt(), fc=nn.Linear(4, 4))
    example, data = torch.randn(2, 4), torch.cat([torch.randn(40, 4), 1000 * torch.ones(1, 4)])
    report = export(model, example, path, precision="fp16", data=data)
    assert [node.op for node in report.kept_in_fp32] == ["Pow", "ReduceSum", "Sqrt"]
    assert weight_types(path) == {"fc": TensorProto.FLOAT16}
    assert not export(model, example, path, precision="fp16").kept_in_fp32


@pytest.mark.slow
def test_a_guard_against_zero_is_not_rounded_to_zero(path):
    model = Composed(lambda s, x: F.normalize(x.relu()))
    report = export(model, torch.randn(4, 40), path, precision="fp16")
    assert "too small for fp16" in report.kept_in_fp32[0].reason
    assert not run_file(path, -torch.ones(1, 40))[0].any()


@pytest.mark.slow
def test_resizing_masks_and_positions(path):
    def forward(self, x):
        y = F.interpolate(self.conv(x), scale_factor=2.0, mode="bilinear")
        positions = torch.arange(y.shape[-1]).float() * 1001 % 7  # too large for bf16 on the way
        return (y + positions).masked_fill(positions > 5, float("-inf")).softmax(-1), x.sum(1) > 9

    model = Composed(forward, conv=nn.Conv2d(3, 4, 1))
    for precision in "fp16", "bf16":
        report = export(model, IMAGES, path, precision=precision, dynamic=["width"], tolerance=0.03)
        assert report.passed
        onnx.checker.check_model(path, full_check=True)
