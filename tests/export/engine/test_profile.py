import pytest

from trainops_export import ExportError, TensorSpec
from trainops_export.engine._profile import parse_range, profile_shapes, resolve_profile

IMAGE = TensorSpec("image", "float32", ["n", 3, "height", 8])


@pytest.mark.parametrize("given", ["1:8:32", " 1 : 8 : 32 ", (1, 8, 32), [1, 8, 32]])
def test_ways_to_write_a_range(given):
    assert parse_range("n", given) == [1, 8, 32]


@pytest.mark.parametrize("given", ["", "1:8", "8:4:32", "0:1:2", "a", (1, 2.5, 3), True, 2**31])
def test_bad_ranges_are_refused(given):
    with pytest.raises(ExportError, match="MIN:OPT:MAX"):
        parse_range("n", given)


def test_the_batch_sets_its_own_and_unnamed_leading_axes_only():
    inputs = [IMAGE, TensorSpec("mask", "bool", ["mask_0"]), TensorSpec("boxes", "int64", ["k", 4])]
    profile, notes = resolve_profile(inputs, "1:2:4", {"height": 9, "k": (1, 5, 6)})
    assert profile == {"n": [1, 2, 4], "height": [9, 9, 9], "mask_0": [1, 2, 4], "k": [1, 5, 6]}
    assert profile_shapes(IMAGE, profile) == [[1, 3, 9, 8], [2, 3, 9, 8], [4, 3, 9, 8]]
    assert not notes


def test_the_default_batch_is_not_1_and_not_silent():
    profile, notes = resolve_profile([IMAGE], None, {"height": 9})
    assert profile["n"] == [1, 8, 32]
    assert "1:8:32" in notes[0]


@pytest.mark.parametrize(
    ("shape", "ranges", "message"),
    [
        (["n", "length"], {}, "--range length=MIN:OPT:MAX"),
        (["n", 4], {"width": 3}, "'width' is no dynamic axis"),
        ([1, 4], {}, "first axis is fixed"),
        (["n", 4], {"n": 3}, "has a range already"),
    ],
)
def test_ranges_that_do_not_fit_the_inputs(shape, ranges, message):
    with pytest.raises(ExportError, match=message):
        resolve_profile([TensorSpec("x", "float32", shape)], "1:2:4", ranges)


def test_a_fixed_batch_may_be_repeated():
    assert resolve_profile([TensorSpec("x", "float32", [4, 3])], 4, {}) == ({}, [])
