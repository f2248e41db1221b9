"""A budget that holds on a few samples must hold on fresh ones."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import quantised_graph
from trainops_export import ExportError, ParityError, TensorSpec
from trainops_export.calibration._bound import needed_for, upper_bound
from trainops_export.calibration._budget import Task, measure_for, split_for
from trainops_export.calibration._search import next_choice
from trainops_export.graph._pipeline import MASK, Pipeline, Suppression
from trainops_export.load._annotations import IGNORED, Objects
from trainops_export.load._samples import open_samples
from trainops_export.metrics._boxes import MeanAveragePrecision
from trainops_export.metrics._masks import MeanIoU
from trainops_export.passes.pipeline._attach import with_pipeline

ANCHORS, CLASSES = 12, 4


def samples_of(x):
    return open_samples(x.astype("f"), [TensorSpec("x", "float32", ["n", *x.shape[1:]])])


@pytest.mark.parametrize(("lost", "clopper_pearson"), [(0, 0.994), (1, 1.571), (5, 3.472)])
def test_counts_get_the_exact_bound(lost, clopper_pearson):
    losses = 100.0 * (np.arange(needed_for(1)) < lost)
    assert upper_bound(losses, worst=100) == pytest.approx(clopper_pearson, rel=0.03)


@pytest.mark.parametrize("count", [3, 21])
def test_a_search_on_few_samples_rarely_ends_beyond_the_budget(count):
    """The budget is 1. A loss depends on its sample, and on the luck of each choice."""
    random, ends = np.random.default_rng(0), []
    harms = np.geomspace(1.6, 1e-3, 200).tolist()
    for _ in range(120):
        at, of_samples = 0, random.lognormal(-0.18, 0.6, count)
        for tries in itertools.count(1):
            spent = upper_bound(harms[at] * of_samples * random.lognormal(-0.18, 0.6, count))
            if spent <= 1:
                break
            at = next_choice(harms, at, spent, tries)
        ends.append(harms[at])
    assert np.mean(np.array(ends) > 1) <= 0.05
    assert np.median(ends) > (0.4 if count == 21 else 0.05)  # and not by giving up


@pytest.mark.parametrize("count", [18, 64, 700])
def test_the_samples_that_judge_choose_nothing(count):
    split = split_for(samples_of(np.zeros((count, 1))), None, None)
    indices = np.concatenate([part.order for part in split])
    assert min(map(len, split)) >= 2 and len(set(indices)) == len(indices)


def test_a_drop_within_the_budget_does_not_pass_unless_the_samples_tell(tmp_path):
    g, random = Graph("n", 8), np.random.default_rng(0)
    weight = random.normal(size=(8, 5))
    y = g.op("MatMul", g.op("Add", "x", 11.0), weight - weight.mean(0))
    x = random.normal(size=(192, 8)).astype("f")
    with pytest.raises(ParityError, match=r"too few to tell\. Give --data with \d+") as failure:
        quantised_graph(tmp_path, g, y, x[:12], check=False)
    budget = failure.value.report.quantisation.budget
    assert budget.drop + budget.standard_error < 1 < budget.bound
    assert quantised_graph(tmp_path, g, y, x, check=False)[2].quantisation.budget.holds


def detector(noise):
    """Its input holds each anchor's corners and scores, and what rounding does to them."""
    g = Graph("n", 2, ANCHORS, 4 + CLASSES)
    y = g.op(
        "Add", g.op("Gather", "x", 0, axis=1), g.op("Mul", g.op("Gather", "x", 1, axis=1), noise)
    )
    boxes, logits = (g.op("Slice", y, [a], [b], [2]) for a, b in [(0, 4), (4, 4 + CLASSES)])
    model = ir.from_proto(g.model(boxes, g.op("Sigmoid", logits)))
    for value in model.graph.outputs:
        value.shape = ir.Shape(["n", ANCHORS, 4])
    return model


def scenes(count, random, mean=-3.5):
    x = random.normal(size=(count, 2, ANCHORS, 4 + CLASSES))
    x[:, 0, :, :4] = np.array([0, 0, 10, 10]) + 20 * np.arange(ANCHORS)[:, None]
    x[:, 0, :, 4:] = mean + 2 * x[:, 0, :, 4:]
    x[:, 1] *= random.lognormal(0, 0.6, (count, 1, 1))
    return samples_of(x)


def detection_budget(samples, noise):
    pipeline = Pipeline(nms=Suppression(0.25, 1.0, 30, clip="never", classes=CLASSES))
    task = Task("map", pipeline, lambda model: with_pipeline(model, pipeline, {}))
    return measure_for(detector(0.0), samples, None, task, []).of(detector(noise))


@pytest.mark.slow
def test_a_detector_just_beyond_its_budget_does_not_pass_by_luck():
    random = np.random.default_rng(0)
    assert 5 < detection_budget(scenes(128, random), 0.085).drop < 7
    draws = [detection_budget(scenes(16, random), 0.085) for _ in range(10)]
    assert any(budget.drop + budget.standard_error < 5 for budget in draws)
    assert not any(budget.holds for budget in draws)
    assert detection_budget(scenes(24, random), 0.01).holds


def test_too_few_objects_are_refused_with_the_number_of_pictures_needed():
    with pytest.raises(ExportError, match=r"60 objects.* 24 pictures .* have 14\. .* with 103 "):
        detection_budget(scenes(24, np.random.default_rng(0), mean=-5.7), 0.01)


def test_a_rare_class_that_was_lucky_does_not_hide_what_the_others_lose():
    """One class loses half of its 8 objects, and 4 classes keep their only one."""
    corners, labels = np.array([0, 0, 10, 10]) + 20 * np.arange(12)[:, None], np.arange(12)
    own = {"boxes": corners, "scores": np.ones(12), "labels": labels * (labels < 5), "count": 12}
    (metric := MeanAveragePrecision()).add(own, own | {"count": 8}, None)
    assert 100 - metric.scores()[0].artifact == pytest.approx(50 / 5, abs=0.2)
    expected = 100 * ((4 + 1 / 3) / 9 + 4 * (1 / 3) / 2) / 5
    assert metric.drops(np.ones((1, 1), bool))[1] == pytest.approx([expected], abs=0.3)


def found_objects(random):
    corners = np.array([0, 0, 10, 10]) + 20 * np.arange(6)[:, None]
    sides = [
        {"boxes": corners + random.normal(0, 0.6, (6, 4)), "count": random.integers(7)}
        | {"scores": random.random(6), "labels": random.permutation(6) // 5 + np.arange(6) % 2}
        for _ in range(2)
    ]
    return *sides, Objects(corners, np.arange(6) % 2, np.arange(6) == 2)


def found_masks(random):
    masks = random.integers(random.integers(2, 4), size=(3, 6, 6))
    return {MASK: masks[0]}, {MASK: masks[1]}, np.where(np.eye(6), IGNORED, masks[2])


def found_foreground(random):
    *sides, truth = found_masks(random)
    return *({MASK: side[MASK] % 2} for side in sides), truth.clip(max=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "draw", "has_truth"),
    [
        (MeanAveragePrecision, found_objects, True),
        (lambda: MeanIoU(4), found_masks, True),
        (lambda: MeanIoU(4), found_masks, False),
        (lambda: MeanIoU(1), found_foreground, True),
    ],
)
def test_a_subsets_drop_is_the_librarys_figure_on_it(new, draw, has_truth):
    random = np.random.default_rng(0)
    rows, subsets = [draw(random) for _ in range(6)], np.arange(6) % 3 != np.arange(-1, 3)[:, None]

    def metric_of(subset):
        metric = new()
        for model, artifact, truth in itertools.compress(rows, subset):
            metric.add(model, artifact, truth if has_truth else None)
        return metric

    scores = [metric_of(subset).scores()[0] for subset in subsets]
    expected = [(score.model if has_truth else 100) - score.artifact for score in scores]
    assert metric_of(subsets[0]).drops(subsets)[1] == pytest.approx(expected, abs=1e-4)
