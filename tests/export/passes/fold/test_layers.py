"""Folding into convolutions and matrix products."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.export.passes.fold.graphs import Graph


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_batch_norms_on_both_sides_fold_into_an_unpadded_conv(tmp_path, rank, group):
    g = Graph("n", 4, *[5] * rank)
    conv = g.conv(g.bn("x", 4), 4, 8, [2] * rank, group, bias=group == 2, name="conv")
    report = g.fold(tmp_path, g.bn(conv, 8))
    assert [fate.into for fate in report.folded] == [["conv"], ["conv"]]
    assert g.left == ["Conv"]


@pytest.mark.parametrize("group", [1, 2])
def test_conv_transpose_is_scaled_along_its_output_channels(tmp_path, group):
    g = Graph("n", 4, 5, 5)  # as many channels in as out, so the wrong axis would fit too
    conv = g.op("ConvTranspose", "x", g.weight(4, 4 // group, 3, 3), group=group, strides=[2, 2])
    g.fold(tmp_path, g.bn(conv, 4))
    assert g.left == ["ConvTranspose"]


@pytest.mark.parametrize("padding", [{"pads": [0, 1, 0, 0]}, {"auto_pad": "SAME_UPPER"}])
def test_batch_norm_before_a_padded_conv_is_kept_with_the_reason(tmp_path, padding):
    g = Graph("n", 4, 5, 5)
    report = g.fold(tmp_path, g.conv(g.bn("x", 4), 4, 4, (3, 3), name="conv", **padding))
    assert "conv pads with zeros" in report.kept[0].reason


def test_a_pure_scale_folds_into_a_padded_conv(tmp_path):
    g = Graph("n", 4, 5, 5)
    g.fold(tmp_path, g.conv(g.op("Mul", "x", g.weight(4, 1, 1)), 4, 4, (3, 3), pads=[1] * 4))
    assert g.left == ["Conv"]


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("bias", [None, (), (4,), (1, 4)])
def test_gemm_with_factors(tmp_path, transposed, bias):
    g = Graph("n", 4)
    biases = [] if bias is None else [g.weight(*bias)]
    gemm = g.op(
        "Gemm", g.bn("x", 4), g.weight(4, 4), *biases, transB=transposed, alpha=2.0, beta=0.5
    )
    g.fold(tmp_path, g.bn(gemm, 4))
    assert g.left == ["Gemm"]


def test_gemm_with_a_transposed_input_has_its_channels_first(tmp_path):
    g = Graph(4, 4)
    report = g.fold(tmp_path, g.op("Gemm", g.bn("x", 4), g.weight(4, 4), transA=1))
    assert "another axis" in report.kept[0].reason


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("side", ["before", "after"])
def test_matmul_ends_with_one_bias(tmp_path, has_bias, side):
    g = Graph("n", 4)
    y = g.op("MatMul", g.bn("x", 4) if side == "before" else "x", g.weight(4, 6))
    y = g.op("Add", g.weight(6), y) if has_bias else y
    g.fold(tmp_path, g.bn(y, 6) if side == "after" else y)
    assert g.left == ["MatMul", "Add"]


def test_a_conv_output_that_is_also_used_elsewhere_is_unchanged(tmp_path):
    g = Graph("n", 4, 5, 5)
    conv = g.conv("x", 4, 4, name="conv")
    for other in conv, g.op("Relu", conv):
        report = g.fold(tmp_path, other, g.bn(conv, 4))
        assert "conv is also used elsewhere" in report.kept[0].reason


def test_a_shared_weight_is_copied_and_the_growth_reported(tmp_path):
    g = Graph("n", 4, 5, 5)
    weight = g.weight(16, 4, 3, 3)
    report = g.fold(tmp_path, g.bn(g.op("Conv", "x", weight), 16), g.op("Conv", "x", weight))
    assert report.folded[0].copied_bytes == 16 * 4 * 3 * 3 * 4
    assert (
        0 < report.weight_bytes_after - report.weight_bytes_before <= report.folded[0].copied_bytes
    )
    assert "2,304 bytes copied" in report.to_text(verbose=True)


def test_a_large_tied_weight_folds_through_its_transpose(tmp_path):
    g = Graph("n", 600)
    weight = g.weight(600, 600)
    y = g.bn(g.op("MatMul", "x", g.op("Transpose", weight, perm=[1, 0])), 600)
    report = g.fold(tmp_path, g.op("MatMul", g.op("Relu", y), weight))
    assert report.folded[0].copied_bytes == 600 * 600 * 4


def test_folding_twice_into_one_weight_rounds_once(tmp_path):
    g = Graph("n", 4, 1, 1)
    g.fold(tmp_path, g.bn(g.conv(g.bn("x", 4, epsilon=0.0), 4, 4), 4, epsilon=0.0))
    arrays = [numpy_helper.to_array(tensor).astype(np.float64) for tensor in g.initializers]
    inner, outer = arrays[2] / np.sqrt(arrays[3]), arrays[8] / np.sqrt(arrays[9])
    exact = arrays[4][:, :, 0, 0] * outer[:, None] * inner
    weight = next(t for t in onnx.load(tmp_path / "out.onnx").graph.initializer if len(t.dims) == 4)
    assert np.array_equal(numpy_helper.to_array(weight)[:, :, 0, 0], exact.astype(np.float32))


def test_a_fold_that_would_overflow_an_fp16_file_is_refused(tmp_path):
    g = Graph("n", 4, 2, 2, dtype=np.float16)
    conv = g.conv(g.op("Mul", "x", 1e-3), 4, 4, bias=False)
    g.initializers[-1].CopyFrom(
        numpy_helper.from_array(np.full((4, 4, 1, 1), 900, np.float16), "c1")
    )
    report = g.fold(tmp_path, g.bn(conv, 4, scale=np.full(4, 200.0)), tolerance=1e-3)
    assert "would not be finite in float16" in report.kept[0].reason


def test_a_computed_weight_is_left_alone(tmp_path):
    g = Graph(4, 4)
    report = g.fold(tmp_path, g.bn(g.op("MatMul", "x", "x", name="product"), 4))
    assert "product has no constant" in report.kept[0].reason
