"""The rules of TensorRT's developer guide, and what ONNX Runtime really fuses."""

import numpy as np
import onnx
import pytest

from tests.export.models import operators
from tests.export.quantised import File, pictures, run

pytestmark = pytest.mark.slow


def test_tensorrt_gets_symmetric_inputs_weights_by_channel_and_float_biases(quantised):
    onnx.checker.check_model(quantised()[0], full_check=True)
    file = File(quantised()[0])
    layers = file.of_type("Conv", "Gemm")
    assert len(layers) == 9
    for layer in layers:
        x, weight = file.source(layer), file.source(layer, 1)
        assert x.op_type == weight.op_type == "DequantizeLinear"
        assert file.source(x).op_type == "QuantizeLinear" and file.array(x.input[1]).shape == ()
        codes, steps = file.array(weight.input[0]), file.array(weight.input[1])
        assert codes.dtype == np.int8 and steps.shape == codes.shape[:1]
        assert file.array(layer.input[2]).dtype == steps.dtype == np.float16
    for node in file.of_type("QuantizeLinear", "DequantizeLinear"):
        assert file.array(node.input[2]).dtype == np.int8 and not file.array(node.input[2]).any()


def test_tensorrt_can_fuse_conv_add_and_activation(quantised):
    file = File(quantised()[0])
    for conv in file.of_type("Conv"):
        assert file.following(conv) in (["Relu"], ["Add"], ["HardSwish"])
    (add,) = file.of_type("Add")
    assert [file.source(add, i).op_type for i in (0, 1)] == ["Conv", "DequantizeLinear"]
    assert file.following(add) == ["Relu"]


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_pools_and_concatenations_keep_one_step(quantised, target):
    file = File(quantised("int8", target)[0])
    for node in file.of_type("MaxPool", "Concat"):
        around = [file.producers[name] for name in node.input] + file.readers[node.output[0]]
        assert {n.op_type for n in around} == {"DequantizeLinear", "QuantizeLinear"}
        assert len({float(file.array(n.input[1])) for n in around}) == 1


def test_onnxruntime_runs_integer_kernels_that_cannot_overflow(quantised, tmp_path):
    path, x = quantised("int8", "onnxruntime")[0], pictures(64, seed=1)
    actual = run(path, x, optimised_to=tmp_path / "fused.onnx")
    fused = operators(tmp_path / "fused.onnx")
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (9, 1, 1)  # with a gate
    assert not {"Conv", "FusedConv", "Gemm", "Add", "Relu", "HardSigmoid"} & fused.keys()
    assert np.linalg.norm(actual - run(path, x, as_written=True)) < 0.01 * np.linalg.norm(actual)
    file = File(path)
    for name in "stem.0/Conv", "first.0/Conv", "last.0/Conv", "head/Gemm":
        codes = file.array(file.source(file.named(name), 1).input[0]).astype(int)
        ordered = np.sort(codes.reshape(len(codes), -1))
        assert 120 < max(ordered[:, -2:].sum(1).max(), -ordered[:, :2].sum(1).min()) <= 128


def test_a_pictures_three_channels_are_padded_to_four_for_a_cpu_alone(quantised):
    for target, channels in ("onnxruntime", 4), ("tensorrt", 3):
        file = File(quantised("int8", target)[0])
        codes = file.array(file.source(file.named("stem.0/Conv"), 1).input[0])
        assert codes.shape[1] == channels and not codes[:, 3:].any()
        assert file.model.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 3


def test_fp8_leaves_the_convolutions_that_tensorrt_has_no_kernel_for(quantised):
    path, report = quantised("fp8")
    left = {layer.name for layer in report.quantisation.layers if layer.reason}
    assert left == {"stem.0", "right.0", "depthwise.0"}
    file = File(path)
    types = {file.tensors[node.input[2]].data_type for node in file.of_type("DequantizeLinear")}
    assert types == {onnx.TensorProto.FLOAT8E4M3FN}
