"""Large values never hide small ones, and rounding never fails a right file."""

import tracemalloc

import numpy as np
import onnx
import pytest
import torch

from tests.export.models import Composed
from tests.export.passes.fold.graphs import Graph
from trainops_export import verify
from trainops_export.graph._terms import broken
from trainops_export.parity._detections import compare_table
from trainops_export.report import Condition

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(6, 40))


def passes(tmp_path, g, output, function, x, **options):
    onnx.save(g.model(output), tmp_path / "m.onnx")
    return verify(Composed(lambda self, x: function(x)), tmp_path / "m.onnx", x, **options).passed


@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize("fill", [-1e9, -1e4, -np.inf])
@pytest.mark.parametrize("factor", [1, 1.01])
def test_masked_logits(tmp_path, fill, factor, tolerance):
    """Each sample masks other classes, so no slice is free of the mask."""

    def model(x):
        logits = x @ torch.tensor(WEIGHT, dtype=x.dtype)
        return logits.masked_fill(x.repeat(1, 7)[:, :40] > 0, fill)

    g = Graph("n", 6)
    mask = g.op("Greater", g.op("Gather", "x", np.arange(40) % 6, axis=1), 0.0)
    y = g.op("Where", mask, float(fill), g.op("MatMul", "x", WEIGHT * factor))
    assert passes(tmp_path, g, y, model, torch.randn(16, 6), tolerance=tolerance) == (factor == 1)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beside_boxes_in_fp16(tmp_path, rows, sign):
    scales = np.array([640, 640, 320, 40, 1.0])
    g = Graph("n", rows, 5, dtype=np.float16)
    y = g.op("Mul", g.op("Sigmoid", g.op("Mul", "x", [1, 1, 1, 1, float(sign)])), scales)

    def model(x):
        return x.sigmoid() * torch.tensor(scales, dtype=x.dtype)

    assert passes(tmp_path, g, y, model, torch.randn(2, rows, 5)) == (sign == 1)


def test_tiny_probabilities_and_closed_relus_pass(tmp_path):
    weight = RANDOM.normal(size=(6, 3000)) * 8
    for op, function in ("Sigmoid", torch.sigmoid), ("Relu", torch.relu):
        g = Graph(1, 6)
        y = g.op(op, g.op("MatMul", "x", weight))

        def model(x, function=function):
            return function(x @ torch.tensor(weight, dtype=x.dtype))

        assert passes(tmp_path, g, y, model, torch.randn(8, 6))


SCORES = np.array([0.9, 0.8, 0.5, 0.5, 0.31, 0.3])
FOUND = {"boxes": RANDOM.uniform(0, 640, (6, 4)), "scores": SCORES, "labels": np.arange(6)}


def rows(*indices):
    return {name: x[list(indices)] for name, x in FOUND.items()}


@pytest.mark.parametrize(
    ("actual", "shaken", "problem"),
    [
        (rows(0, 1, 3, 2, 4, 5), FOUND, ""),  # a tie
        (rows(0, 1, 2, 3, 4), rows(0, 1, 2, 3, 4), ""),  # the last sits on the threshold
        (rows(0, 1, 2, 3, 4), FOUND, "1 of 11 rows have no partner"),
        (rows(0, 0, 1, 2, 3, 4, 5), FOUND, "1 of 13"),
        (rows(5, 4, 3, 2, 1, 0), FOUND, "no longer sorted"),
        (FOUND | {"labels": FOUND["labels"] + 1}, FOUND, "12 of 12"),
        (FOUND | {"scores": SCORES * 0.999}, FOUND, "12 of 12"),
        (FOUND | {"boxes": FOUND["boxes"][::-1]}, FOUND, "12 of 12"),
        ({name: x[:0] for name, x in FOUND.items()}, FOUND, "6 of 6"),
    ],
)
def test_detections_are_a_set_of_rows(actual, shaken, problem):
    def others(look):
        return shaken if look else FOUND

    (result, *_), _ = compare_table(list(FOUND), 0, actual, FOUND, others, 8, "fp32", None)
    assert problem in result.problem and result.passed == (not problem)


@pytest.mark.parametrize("moves", [False, True])
def test_a_lone_object_may_move_in_int8_only_if_some_rounding_moves_it(moves):
    moved = rows(0) | {"scores": SCORES[:1] * 0.9}

    def others(look):
        vanished = {name: x[:0] for name, x in FOUND.items()}
        return {1: vanished, 2: moved if moves else rows(0)}.get(look, rows(0))

    (result, *_), _ = compare_table(list(FOUND), 0, moved, rows(0), others, 8, "int8", None)
    assert result.passed == moves


@pytest.mark.parametrize("rule", ["n.__class__ == 0", "open('{}', 'w') == 0", "9 ** 9 ** n < 0"])
def test_a_condition_from_a_file_is_only_ever_arithmetic(tmp_path, rule):
    assert not broken([Condition(rule.format(tmp_path / "ran"))], {"n": 9})
    assert broken([Condition("max(n, 2) % 4 == 0")], {"n": 9}) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [1, 0, 2, 3, 4, 5]])
def test_logits_after_a_top_k_keep_their_places(tmp_path, order):
    g = Graph("n", 6)
    gate = g.op("TopK", "x", [1], outputs=["index"])
    y = g.op("Gather", g.op("Mul", "x", gate), order, axis=1)
    verdict = passes(tmp_path, g, y, lambda x: x * x.topk(1).values, torch.randn(4, 6))
    assert verdict == (order == sorted(order))


def test_outputs_that_stay_empty_are_no_pass(tmp_path):
    g = Graph(1, 6)
    onnx.save(
        g.model(g.op("Compress", "x", g.op("Greater", g.op("Squeeze", "x"), 9e9))),
        tmp_path / "m.onnx",
    )
    report = verify(Composed(lambda self, x: x[x > 9e9]), tmp_path / "m.onnx")
    assert report.status == "inconclusive" and "stayed empty" in report.notes[0]


def test_memory_does_not_grow_with_the_samples(tmp_path):
    g, peaks = Graph("n", 1, 32, 32), []
    onnx.save(g.model(g.op("Tile", "x", [1, 8, 1, 1])), tmp_path / "m.onnx")
    model = Composed(lambda self, x: x.repeat(1, 8, 1, 1))
    verify(model, tmp_path / "m.onnx")  # pays for the imports
    for count in 32, 320:
        np.save(tmp_path / "x.npy", RANDOM.normal(size=(count, 1, 32, 32)))
        tracemalloc.start()
        assert verify(model, tmp_path / "m.onnx", tmp_path / "x.npy").samples == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_scores_that_nearly_tie_may_change_places(tmp_path):
    """ONNX Runtime's sigmoid is too coarse to tell these apart, and torch's is not."""
    g = Graph(1, 400)
    scores = g.op("TopK", g.op("Sigmoid", "x"), [200], outputs=["index"])
    onnx.save(g.model(scores, g.op("Cast", "index", to=1)), tmp_path / "m.onnx")

    def forward(self, x):
        found = x.sigmoid().topk(200)
        return found.values, found.indices.to(x.dtype)

    assert verify(Composed(forward), tmp_path / "m.onnx", -7 + 1e-3 * torch.randn(1, 400)).passed
