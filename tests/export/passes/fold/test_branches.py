import pytest

from tests.export.passes.fold.graphs import Graph


@pytest.mark.parametrize("group", [1, 2, 4])
def test_repvgg_block_becomes_one_conv(tmp_path, group):
    g = Graph("n", 4, "height", "width")
    wide = g.bn(g.conv("x", 4, 4, (3, 3), group, pads=[1] * 4, name="wide"), 4)
    narrow = g.bn(g.conv("x", 4, 4, (1, 1), group, name="narrow"), 4)
    report = g.fold(tmp_path, g.op("Add", g.op("Add", wide, narrow), g.bn("x", 4, name="bare")))
    assert g.left == ["Conv"]
    assert report.merges[0].branches == ["wide", "narrow", "bare"]
    assert len(report.folded) == 3


@pytest.mark.parametrize(
    ("first", "second", "convs"),
    [
        ({"kernel": (1, 3), "pads": [0, 1, 0, 1]}, {"kernel": (3, 1), "pads": [1, 0, 1, 0]}, 1),
        ({"kernel": (3, 3), "pads": [2] * 4, "dilations": [2, 2]}, {}, 1),
        ({"kernel": (3, 3), "pads": [1] * 4, "strides": [2, 2]}, {"strides": [2, 2]}, 1),
        ({"kernel": (2, 2), "pads": [1, 1, 0, 0]}, {"kernel": (2, 2), "pads": [0, 0, 1, 1]}, 1),
        ({"kernel": (2, 3), "auto_pad": "SAME_LOWER"}, {}, 1),
        # Exact, but a 7x7 conv is slower than the two.
        ({"kernel": (1, 7), "pads": [0, 3, 0, 3]}, {"kernel": (7, 1), "pads": [3, 0, 3, 0]}, 2),
        ({"group": 2}, {}, 2),
        # The second output is 1x1, and the sum broadcasts it.
        ({}, {"kernel": (7, 7)}, 2),
        # Both outputs are 4x4, but from different places.
        ({"strides": [2, 2]}, {"kernel": (4, 4)}, 2),
    ],
)
def test_two_convs_merge_only_where_that_is_exact_and_no_slower(tmp_path, first, second, convs):
    g = Graph("n", 4, 7, 7)
    g.fold(tmp_path, g.op("Sub", g.conv("x", 4, 6, **first), g.conv("x", 4, 6, **second)))
    assert g.left.count("Conv") == convs


def test_other_terms_of_the_sum_stay(tmp_path):
    g = Graph("n", 4, 5)
    y = g.op("Sub", g.op("Relu", "x"), g.conv("x", 4, 4, (3,), pads=[1, 1]))
    g.fold(tmp_path, g.op("Sum", y, g.op("Tanh", "x"), "x"))
    assert sorted(g.left) == ["Add", "Add", "Conv", "Relu", "Tanh"]


def test_a_branch_that_is_also_used_elsewhere_stays(tmp_path):
    g = Graph("n", 4, 5, 5)
    shared = g.conv("x", 4, 4)
    assert not g.fold(tmp_path, g.op("Add", shared, g.conv("x", 4, 4)), shared).merges


def test_nested_sums_with_batch_norms_behind_them(tmp_path):
    g = Graph("n", 4, 5, 5)
    mixed = g.op("Sub", g.conv("x", 4, 4, (3, 3), 4, pads=[1] * 4), g.bn("x", 4))
    g.fold(tmp_path, g.bn(g.op("Add", "x", g.op("Mul", mixed, g.weight(4, 1, 1))), 4))
    assert g.left == ["Conv"]
