import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from tests.export.engine.support import images, write_graph
from trainops_export import ExportError, verify
from trainops_export.graph._onnx_file import load_onnx, save_onnx
from trainops_export.passes.plugins._batch_norm import insert_batch_norm_plugins, replace_plugins
from trainops_export.passes.plugins._nodes import is_plugin, settings_of
from trt_plugins._batch_norm import IDENTITY, LEAKY_RELU, RELU, SILU, BatchNorm


def plugins(model):
    return [node for node in model.graph if is_plugin(node, BatchNorm)]


def fused(model):
    """For each plugin: its activation, and whether it has a residual."""
    return [(settings_of(n, BatchNorm).activation, len(n.inputs) == 6) for n in plugins(model)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.slow
def test_export_puts_in_plugins_with_the_unfolded_fp32_statistics(net, exported_as, precision):
    model = load_onnx(exported_as(batch_norm="plugin", precision=precision))
    expected = [(IDENTITY, False)] * 2 + [(RELU, True), (LEAKY_RELU, False), (SILU, False)]
    assert sorted(fused(model)) == expected
    first = plugins(model)[0]
    assert settings_of(first, BatchNorm).epsilon == pytest.approx(1e-3)
    assert settings_of(first, BatchNorm).slope == pytest.approx(0.2)
    assert first.inputs[0].dtype.bitwidth == int(precision[2:])
    assert np.array_equal(first.inputs[4].const_value.numpy(), net.norms[0].running_var)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.slow
def test_onnx_runtime_verifies_such_a_file_down_to_each_batch_norm(net, exported_as, precision):
    report = verify(net, exported_as(batch_norm="plugin", precision=precision), images())
    assert (report.passed, report.precision) == (True, precision)
    assert {"norms.0", "norms.1", "norms.2", "norms.3"} <= {layer.name for layer in report.layers}


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("t = Add(x, y) z = Relu(t)", (RELU, True)),
        ("t = Add(y, row) z = Relu(t)", (IDENTITY, False)),  # broadcasts
        ("z = Add(y, y)", (IDENTITY, False)),
        ("t = Relu(y) z = Add(t, y)", (IDENTITY, False)),  # needs y itself
        ("late = Neg(x) z = Add(y, late)", (IDENTITY, True)),
        ("s = Shape(y) t = Relu(y) z = Reshape(t, s)", (RELU, False)),
        ("g = Sigmoid(y) z = Mul(g, y)", (SILU, False)),
        ("g = Sigmoid(y) t = Mul(y, g) z = Add(t, g)", (IDENTITY, False)),
        ("g = Sigmoid(y) z = Mul(x, g)", (IDENTITY, False)),
    ],
)
def test_only_what_is_exact_is_fused_and_the_way_back_agrees(tmp_path, rest, expected):
    source = write_graph(
        tmp_path / "source.onnx",
        """(float[n, 2] x) => (float[n, 2] z)
        <float[2] row = {2, 0.5}, float16[2] half = {15360, 16384}>
        {y = BatchNormalization<epsilon = 0.25>(x, row, row, half, half) """
        + rest
        + "}",
    )
    model = ir.passes.common.ShapeInferencePass()(load_onnx(source)).model
    assert len(insert_batch_norm_plugins(model)) == 1
    assert fused(model) == [expected]
    assert {value.dtype for value in plugins(model)[0].inputs} == {ir.DataType.FLOAT}
    assert replace_plugins(model)
    ir.passes.common.CheckerPass(full_check=True)(model)

    save_onnx(model, tmp_path / "back.onnx")
    plain = tmp_path / "plain.onnx"
    write_graph(
        plain,
        "(float[n, 2] x) => (float[n, 2] z) <float[2] row = {2, 0.5}, float[2] half = {1, 2}>"
        "{y = BatchNormalization<epsilon = 0.25>(x, row, row, half, half) " + rest + "}",
    )
    feeds = {"x": np.random.default_rng(0).standard_normal((9, 2), np.float32)}
    back, wanted = (
        onnxruntime.InferenceSession(p, providers=["CPUExecutionProvider"]).run(None, feeds)
        for p in (tmp_path / "back.onnx", plain)
    )
    np.testing.assert_allclose(back, wanted, rtol=1e-6)


def test_batch_statistics_stay_as_they_are(tmp_path):
    text = """(float[n, 1] x) => (float[n, 1] y) <float[1] s = {1}>
        {y, m, v = BatchNormalization<training_mode = 1>(x, s, s, s, s)}"""
    assert insert_batch_norm_plugins(load_onnx(write_graph(tmp_path / "a.onnx", text))) == []


def test_a_newer_node_is_refused(tmp_path):
    text = """(float[n, 1] x) => (float[n, 1] y) <float[1] s = {1}>
        {y = trainops.TrainopsBatchNorm<version = 2>(x, s, s, s, s)}"""
    with pytest.raises(ExportError, match="Upgrade trainops"):
        replace_plugins(load_onnx(write_graph(tmp_path / "a.onnx", text)))
