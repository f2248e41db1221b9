"""Which layers stay in floats, under each kind of accuracy budget."""

import numpy as np
import onnx
import pytest
import torch

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import File, every_layer, patterns, pictures, quantised_graph, run
from trainops_export import ExportError, ParityError, TensorSpec
from trainops_export.calibration._budget import split_for
from trainops_export.calibration._harm import Harm
from trainops_export.calibration._quantiser import Quantiser
from trainops_export.calibration._variance import Variance
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.graph._specs import input_specs
from trainops_export.load._samples import open_samples
from trainops_export.passes.quantise._grid import Scheme
from trainops_export.runtimes._onnxruntime import run_session, session_of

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
def test_by_default_a_small_harmful_layer_stays_in_floats(tmp_path, target):
    (g, y), x = with_one_fragile_layer(200), RANDOM.normal(size=(256, 8)).astype(np.float32)
    source, path, report = quantised_graph(tmp_path, g, y, x, target=target)
    found = report.quantisation
    assert [layer.name for layer in found.layers if layer.reason] == ["fragile"]
    assert found.harm_is_measured and found.share == pytest.approx(1664 / 1728)
    unseen = RANDOM.normal(size=(256, 8)).astype(np.float32)
    assert np.std(run(path, unseen) - run(source, unseen)) < 0.05 * np.std(run(source, unseen))


@pytest.mark.slow
def test_the_default_budget_takes_as_many_layers_as_it_needs(tmp_path):
    g, weight = Graph("n", 64), RANDOM.normal(size=(64, 64)) / 8
    y = g.op("MatMul", g.op("Add", "x", 300.0), weight - weight.mean(0), name="fragile")
    x = RANDOM.normal(size=(60, 64)).astype(np.float32)
    with torch.inference_mode():
        source, path, report = quantised_graph(tmp_path, g, g.op("MatMul", y, g.weight(64, 8)), x)
    found = report.quantisation
    assert found.share == pytest.approx(1 / 9) and "budget" in found.layers[0].reason
    assert (found.calibration_samples, found.budget.samples) == (32, 20)
    lost = 100 * np.var(run(path, x) - run(source, x)) / np.var(run(source, x))
    assert lost / 3 < found.budget.drop < 3 * lost < 1


def test_a_drop_that_may_be_luck_does_not_end_the_search(tmp_path):
    """One sample that judges is clipped: the drop is within the budget, but as large as its error.

    One that ranks the layers shows which of them does that.
    """
    g, x = Graph("n", 64), np.random.default_rng(0).uniform(-1, 1, (60, 64)).astype(np.float32)
    y = g.op("Tanh", g.op("MatMul", "x", np.eye(64) / 100, name="clips"))
    y = g.op("Concat", y, g.op("MatMul", g.op("Tanh", "x"), np.eye(64, 8) / 100), axis=1)
    split = split_for(open_samples(x, [TensorSpec("x", "float32", ["n", 64])]), None, None)
    x[[split.judging.order[0], split.ranking.order[0]], 0] = 2.9
    found = quantised_graph(tmp_path, g, y, x, check=False)[2].quantisation
    assert [layer.name for layer in found.layers if layer.reason] == ["clips"]


def test_a_file_that_cannot_keep_the_default_budget_does_not_pass(tmp_path):
    g, weight = Graph("n", 8), RANDOM.normal(size=(8, 5))
    y = g.op("MatMul", g.op("Add", "x", 90.0), weight - weight.mean(0))
    with pytest.raises(ParityError, match=r"Verdict: failed(.|\n)*cannot hold") as failure:
        quantised_graph(tmp_path, g, y, RANDOM.normal(size=(48, 8)).astype("f"), check=False)
    assert not (failure.value.report.passed or (tmp_path / "out.onnx").exists())


def test_a_regression_is_not_judged_by_its_largest_entry_alone(tmp_path):
    g, weight = Graph("n", 8), RANDOM.normal(size=(8, 3))
    shifted = g.op("Add", "x", 150.0)
    y = g.op("Gemm", shifted, weight - weight.mean(0), np.array([3.0, 0, 0]))
    y = g.op("Gemm", y, np.array([[1, 1, 1], [1, 1, 1], [1, 1, 1.0]]), np.array([0.1, 0, 0]))
    x, options = RANDOM.normal(size=(200, 8)).astype("f"), {"max_drop": 2, "check": False}
    by_winner = quantised_graph(tmp_path, g, y, x, metric="top1", **options)[2].quantisation
    source, path, report = quantised_graph(tmp_path, g, y, x, **options)
    assert by_winner.share == 1 > report.quantisation.share and "regression" in str(report)
    assert np.var(run(path, x) - run(source, x)) < 0.02 * np.var(run(source, x))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cosine", "largest_error"])
def test_a_budget_in_another_metric(tmp_path, metric):
    def largest_error(outputs, target):
        return np.abs(outputs["after"] - target["after"]).max()

    (g, y), x = with_one_fragile_layer(), RANDOM.normal(size=(96, 8)).astype(np.float32)
    options = {"metric": metric if metric == "cosine" else largest_error, "max_drop": 0.08}
    source, path, report = quantised_graph(tmp_path, g, y, x, check=False, **options)
    a, b = run(path, x), run(source, x)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    drop = 100 * (1 - cosines.mean()) if metric == "cosine" else np.abs(a - b).max(1).mean()
    budget = report.quantisation.budget
    assert metric in budget.measure and drop / 2 < budget.drop < min(2 * drop, 0.08)
    assert report.quantisation.layers[0].name == "fragile" and report.quantisation.share < 1


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_named_layers_stay_in_floats(tmp_path, target):
    g, y = Graph("n", 8), "x"
    for name in "body.0", "body.1.dense", "bodyguard", "head":
        y = g.op("MatMul", y, g.weight(8, 8), name=name)
    x, options = RANDOM.normal(size=(64, 8)).astype("f"), every_layer(target) | {"check": False}
    _, path, report = quantised_graph(tmp_path, g, y, x, keep_float="body,h*d", **options)
    assert [x.name for x in report.quantisation.layers if not x.reason] == ["bodyguard"]
    file = File(path)
    assert sum(node.input[1] in file.tensors for node in file.of_type("MatMul")) == 3
    with pytest.raises(ExportError, match=r"neck names no layer\. The model has body"):
        quantised_graph(tmp_path, g, y, x, keep_float=["neck"])


def test_scores_beside_coordinates_are_judged_apart():
    rows = RANDOM.uniform(size=(8, 6, 50)) * np.array([640] * 4 + [1] * 2)[:, None]
    noisy = rows + RANDOM.normal(0, 0.1, rows.shape)
    assert Variance([rows]).lost(noisy, rows).max() == pytest.approx(0.01 * 12, rel=0.2)


@pytest.mark.slow
def test_each_layers_harm_is_what_rounding_it_alone_does(float_patterns):
    model, x = load_onnx(float_patterns), pictures(128)
    samples = open_samples(x, input_specs(model))
    quantiser = Quantiser(model, samples, Scheme("int8", "tensorrt"), "fp32")
    harm, expected = Harm(quantiser, quantiser.layers, samples), patterns().double()(x.double())
    for layer in quantiser.layers[::2]:
        session = session_of(quantiser.build([layer])[0], optimised=False)
        error = run_session(session, {"x": x.numpy()})["output"] - expected.detach().numpy()
        assert 1 / 3 < harm.of(layer) / (np.mean(error**2) / expected.var().item()) < 3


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
