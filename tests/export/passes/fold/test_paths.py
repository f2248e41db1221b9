"""Folding through the nodes between a batch norm and a layer."""

import numpy as np
import pytest

from tests.export.passes.fold.graphs import Graph


def test_back_through_reshape_and_transpose_with_dynamic_tokens(tmp_path):
    g = Graph("n", "tokens", 4)
    y = g.op("MatMul", "x", g.weight(4, 6))
    flat = g.bn(g.op("Reshape", y, [-1, 6]), 6)
    y = g.op("Transpose", g.op("Reshape", flat, g.op("Shape", y)), perm=[0, 2, 1])
    assert len(g.fold(tmp_path, g.op("Relu", y)).folded) == 1


def test_back_through_a_channel_shuffle(tmp_path):
    g = Graph("n", 4, 5, 5)
    y = g.op("Reshape", g.conv("x", 4, 6), [-1, 2, 3, 5, 5])
    y = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3, 4]), [-1, 6, 5, 5])
    assert not g.fold(tmp_path, g.bn(y, 6)).kept


def test_transpose_that_is_not_its_own_inverse(tmp_path):
    g = Graph(4, 4, 4, 4)
    y = g.op("Transpose", g.op("MatMul", "x", g.weight(4, 4)), perm=[0, 3, 1, 2])
    y = g.bn(g.op("Relu", g.bn(y, 4)), 4)
    y = g.op("MatMul", g.op("Transpose", y, perm=[0, 2, 3, 1]), g.weight(4, 4))
    assert not g.fold(tmp_path, y).kept


def test_forward_through_flatten_into_gemm(tmp_path):
    g = Graph("n", 4, 3, 2)
    g.fold(tmp_path, g.op("Gemm", g.op("Flatten", g.bn("x", 4)), g.weight(24, 5)))
    assert g.left == ["Flatten", "Gemm"]


@pytest.mark.parametrize(("size", "kept"), [(1, 0), (2, 1)])
def test_back_through_flatten_only_if_each_channel_has_one_value(tmp_path, size, kept):
    g = Graph("n", 4, size, size)
    y = g.bn(g.op("Flatten", g.conv("x", 4, 4)), 4 * size * size)
    assert len(g.fold(tmp_path, y).kept) == kept


def test_back_through_concat_into_every_part(tmp_path):
    g = Graph("n", 4, 5, 5)
    parts = g.conv("x", 4, 1, name="a"), g.conv("x", 4, 3, name="b")
    assert g.fold(tmp_path, g.bn(g.op("Concat", *parts, axis=-3), 4)).folded[0].into == ["a", "b"]


def test_one_part_that_cannot_fold_leaves_the_others_unchanged(tmp_path):
    g = Graph("n", 4, 5, 5)
    y = g.op("Concat", g.conv("x", 4, 2), g.op("Relu", "x"), axis=1)
    assert "back through Relu" in g.fold(tmp_path, g.bn(y, 6)).kept[0].reason


def test_forward_through_concat_and_into_several_readers(tmp_path):
    g = Graph("n", 4, 5, 5)
    y = g.op("Concat", g.op("Relu", "x"), g.bn("x", 4), axis=1)
    report = g.fold(tmp_path, g.conv(y, 8, 2, name="a"), g.conv(y, 8, 2, name="b"))
    assert report.folded[0].into == ["a", "b"]


PADDED = {"kernel_shape": [3, 3], "pads": [1] * 4}


@pytest.mark.parametrize("direction", ["backward", "forward"])
@pytest.mark.parametrize(
    ("op", "attributes", "sign", "reason"),
    [
        ("MaxPool", PADDED, 1, None),
        ("MaxPool", PADDED, -1, "negative scale"),
        ("GlobalMaxPool", {}, -1, "negative scale"),
        ("GlobalAveragePool", {}, -1, None),
        ("AveragePool", PADDED, -1, None),
        ("AveragePool", PADDED | {"count_include_pad": 1}, 1, "counts padded zeros"),
        ("AveragePool", {"kernel_shape": [2, 2], "count_include_pad": 1}, 1, None),
    ],
)
def test_pooling(tmp_path, direction, op, attributes, sign, reason):
    g, scale = Graph("n", 4, 5, 5), np.array([1.0, 2.0, 0.5 * sign, 1.0])
    if direction == "backward":
        y = g.bn(g.op(op, g.conv("x", 4, 4), **attributes), 4, scale)
    else:
        y = g.conv(g.op(op, g.bn("x", 4, scale), **attributes), 4, 4)
    report = g.fold(tmp_path, y)
    assert reason in report.kept[0].reason if reason else not report.kept


@pytest.mark.parametrize(("axes", "kept"), [([2, -1], 0), ([1, 2], 1)])
def test_a_mean_over_space_but_not_over_channels(tmp_path, axes, kept):
    g = Graph("n", 4, 4, 4)
    y = g.op("ReduceMean", g.bn("x", 4), axes, keepdims=0)
    assert len(g.fold(tmp_path, g.op("Gemm", y, g.weight(4, 2))).kept) == kept


@pytest.mark.parametrize("op", ["Add", "Sub"])
def test_back_into_both_terms_of_a_sum(tmp_path, op):
    g = Graph("n", 4, 5, 5)
    y = g.op(op, g.conv("x", 4, 4, name="a"), g.conv(g.op("Relu", "x"), 4, 4, name="b"))
    assert g.fold(tmp_path, g.bn(y, 4)).folded[0].into == ["a", "b"]


def test_a_chain_of_mul_and_add_counts_as_one_batch_norm(tmp_path):
    g = Graph("n", 4, 5, 5)
    y = g.op("Sub", g.conv("x", 4, 4), g.weight(1, 4, 1, 1))
    y = g.op("Div", y, np.arange(1.0, 5).reshape(4, 1, 1), name="frozen")
    y = g.op("Sub", g.weight(4, 1, 1), g.op("Mul", 3.0, y))
    (fate,) = g.fold(tmp_path, y).batch_norms
    assert (fate.name, fate.kind, g.left) == ("frozen", "scale and shift", ["Conv"])


def test_a_scale_along_the_width_is_not_taken_for_one_along_the_channels(tmp_path):
    g = Graph("n", 4, 4, 4)
    assert g.fold(tmp_path, g.op("Mul", g.conv("x", 4, 4), g.weight(4))).kept


def test_a_tiny_added_constant_survives(tmp_path):
    g = Graph("n", 4)
    g.fold(tmp_path, g.op("Log", g.op("Add", g.op("Relu", "x"), 1e-10)))
    assert g.left == ["Relu", "Add", "Log"]
