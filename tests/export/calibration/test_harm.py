"""Which layers stay in floats, with an accuracy budget and without."""

import numpy as np
import onnx
import pytest

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import quantised_graph, run
from trainops_export import ExportError, ParityError

RANDOM = np.random.default_rng(0)


def with_one_fragile_layer(classes=5):
    """The middle layer reads a small signal on top of a large constant, which 8 bits lose."""
    g = Graph("n", 8)
    y = g.op("Add", g.op("Tanh", g.op("MatMul", "x", g.weight(8, 8), name="before")), 60.0)
    weight = RANDOM.normal(size=(8, 8))
    y = g.op("Tanh", g.op("MatMul", y, weight - weight.mean(0), name="fragile"))
    return g, g.op("MatMul", y, g.weight(8, classes), name="after")


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [False, True])
def test_the_most_harmful_layer_goes_back_until_the_budget_holds(tmp_path, has_labels):
    (g, y), x = with_one_fragile_layer(), RANDOM.normal(size=(700, 8)).astype(np.float32)
    onnx.save(g.model(y), tmp_path / "in.onnx")
    labels = run(tmp_path / "in.onnx", x).argmax(1)
    data = {"x": x, "labels": labels} if has_labels else x
    _, path, report = quantised_graph(tmp_path, g, y, data, max_drop=4)
    found = report.quantisation
    assert (
        [layer.name for layer in found.layers if layer.reason]
        == ["fragile"]
        == [found.layers[0].name]
    )
    assert found.share == pytest.approx(104 / 168)
    assert (found.budget.measure, found.budget.samples) == (
        "top-1" if has_labels else "agreement",
        444,
    )
    assert found.budget.drop == pytest.approx(
        100 * np.mean(run(path, x).argmax(1) != labels), abs=1
    )
    assert "<rect" in report.to_html() and "Budget: holds" in str(report)


@pytest.mark.slow
def test_a_budget_that_cannot_hold_or_be_told_leaves_the_earlier_file(tmp_path):
    g, weight = Graph("n", 8), RANDOM.normal(size=(8, 5))
    y = g.op("MatMul", g.op("Add", "x", 90.0), weight - weight.mean(0))
    (tmp_path / "out.onnx").write_text("good")
    x = RANDOM.normal(size=(400, 8)).astype(np.float32)
    with pytest.raises(ParityError, match="cannot hold"):
        quantised_graph(tmp_path, g, y, x, max_drop=1)
    with pytest.raises(ExportError, match=r"too little to tell a drop of 0\.5 points.* 600 "):
        quantised_graph(tmp_path, g, y, x, max_drop=0.5)
    assert (tmp_path / "out.onnx").read_text() == "good"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_without_a_budget_a_small_harmful_layer_stays_in_floats(tmp_path, target):
    (g, y), x = with_one_fragile_layer(200), RANDOM.normal(size=(256, 8)).astype(np.float32)
    source, path, report = quantised_graph(tmp_path, g, y, x, target=target)
    found = report.quantisation
    assert [layer.name for layer in found.layers if layer.reason] == ["fragile"]
    assert found.harm_is_measured and found.share == pytest.approx(1664 / 1728)
    unseen = RANDOM.normal(size=(256, 8)).astype(np.float32)
    assert np.std(run(path, unseen) - run(source, unseen)) < 0.05 * np.std(run(source, unseen))


@pytest.mark.slow
def test_without_a_budget_nine_tenths_of_the_work_are_quantised_whatever_the_harm(tmp_path):
    (g, y), x = with_one_fragile_layer(50), RANDOM.normal(size=(256, 8)).astype(np.float32)
    assert quantised_graph(tmp_path, g, y, x, check=False)[2].quantisation.share == 1


def pooled_features(g):
    return g.op("Tanh", g.op("MatMul", "x", g.weight(8, 6)))


def projected_embedding(g):
    return g.op("MatMul", "x", g.weight(8, 128))


def rectified_features(g):
    return g.op("Relu", g.op("MatMul", "x", g.weight(8, 6)))


def small_embedding(g):
    g.op("MatMul", "x", g.weight(8, 6))
    g.nodes[-1].output[0] = "embedding"
    return "embedding"


def detections(g):
    boxes, scores = (g.op("MatMul", "x", g.weight(8, 4)) for _ in range(2))
    return g.op("Concat", boxes, g.op("Sigmoid", scores), axis=1)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    "output",
    [pooled_features, rectified_features, projected_embedding, small_embedding, detections],
)
def test_a_budget_is_refused_where_the_largest_entry_means_nothing(tmp_path, output, has_labels):
    g = Graph("n", 8)
    data = {"x": g.random.normal(size=(200, 8)).astype(np.float32)}
    data |= {"labels": np.arange(200) % 6} if has_labels else {}
    with pytest.raises(ExportError, match="needs an output with a score for each"):
        quantised_graph(tmp_path, g, output(g), data, max_drop=5)
