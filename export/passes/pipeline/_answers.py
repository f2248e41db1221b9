"""From a network's outputs to detections or a mask, in the picture's pixels."""

import itertools

import onnx_ir as ir

from ...graph._builder import FLOAT, INT32, Builder, Expr
from ...graph._pipeline import Pipeline, Suppression
from .._suppression import NONE, boxes_at, suppress, top
from ._pictures import Axis


def detections(g: Builder, raw: list[Expr], axes: list[Axis], nms: Suppression) -> list[Expr]:
    """count, boxes, scores and labels. `raw` has boxes and scores for each level in turn."""
    boxes, scores, labels = _candidates(g, raw[::2], raw[1::2], nms)

    def corners(field: str) -> Expr:
        return g.vector(*(getattr(axis, field) for axis in 2 * axes[::-1])).to(FLOAT)

    resized = corners("resized")  # once: TensorRT-RTX fails on two such vectors that are equal
    if nms.clip == "before":
        boxes = boxes.clamp(0.0, resized)
    counts = scores > nms.score
    if nms.least_side:
        sides = boxes.slice(2, 2, 4) - boxes.slice(2, 0, 2)
        counts = counts & (g.ReduceMin(sides, [2], keepdims=0) >= nms.least_side)
    scores = g.Where(counts, scores, NONE)
    scores, places = suppress(g, boxes, scores, labels, nms.iou, nms.max_detections)
    shares = (boxes_at(g, boxes, places) + corners("start")) / resized
    boxes = (shares.clamp(0.0, 1.0) if nms.clip == "after" else shares) * corners("length")
    found, labels = scores > NONE, g.GatherElements(labels, places, axis=1) + nms.first_label
    return [
        g.ReduceSum(found.to(INT32), [1], keepdims=0),
        g.Where(found.unsqueeze(2), boxes, 0.0),
        g.Relu(scores),
        g.Where(found, labels, 0).to(INT32),
    ]


def _candidates(g: Builder, found: list[Expr], rated: list[Expr], nms: Suppression) -> list[Expr]:
    """(batch, anchors, 4) or a box for each class, and (batch, anchors, classes), as flat lists."""
    is_for_each_class = len(found[0].value.shape or ()) == 4
    boxes, scores = _joined(g, found), _joined(g, rated)
    classes = nms.classes - nms.first_label
    if nms.candidates == "best":
        best = g.ArgMax(scores, axis=2, keepdims=0)
        return [boxes, g.ReduceMax(scores, [2], keepdims=0), best]
    if nms.candidates == "class":
        scores, anchors = top(g, scores.permute(0, 2, 1), nms.top)
        places = (anchors * classes + g.range(classes).unsqueeze(1)).reshape(0, -1)
        scores = scores.reshape(0, -1)
    elif nms.candidates == "level":
        scores, places = _top_of_levels(g, scores, [x.size(1) for x in rated], classes, nms.top)
    else:
        scores = scores.reshape(0, -1)
        places = g.Expand(g.range(scores.size(1)), g.Shape(scores))
    rows = places if is_for_each_class else places // classes
    return [boxes_at(g, boxes.reshape(0, -1, 4), rows), scores, places % classes]


def _joined(g: Builder, levels: list[Expr]) -> Expr:
    parts = [x if x.value.dtype == FLOAT else x.to(FLOAT) for x in levels]
    return g.Concat(*parts, axis=1) if len(parts) > 1 else parts[0]


def _top_of_levels(
    g: Builder, scores: Expr, lengths: list[Expr], classes: int, count: int
) -> tuple[Expr, Expr]:
    """On a GPU, one block searches each row of a TopK. So the levels are rows, side by side.

    And the best scores lie among the best anchors, which leaves thousands to search, not millions.
    """
    ends = list(itertools.accumulate(lengths))
    first, end = (g.vector(*each).unsqueeze(1) for each in ([0, *ends[:-1]], ends))
    members, last = g.range(g.Max(*lengths)) + first, end - 1
    best = g.Gather(g.ReduceMax(scores, [2], keepdims=0), g.Min(members, last), axis=1)
    best, within = top(g, g.Where(members < end, best, NONE), count)
    anchors = g.Min(within + first, last)
    rows = g.GatherElements(scores, g.Expand(anchors.reshape(0, -1, 1), [1, 1, classes]), axis=1)
    rows = g.Where((best > NONE).reshape(0, -1, 1), rows, NONE).reshape(0, len(lengths), -1)
    found, at = g.TopK(rows, [count], results=2)
    places = g.GatherElements(anchors, at // classes, axis=2) * classes + at % classes
    return found.reshape(0, -1), places.reshape(0, -1)


def mask(g: Builder, scores: Expr, axes: list[Axis], pipeline: Pipeline) -> Expr:
    """The scores are resized, and only then does a class win."""

    def resized(x: Expr, field: str) -> Expr:
        sizes = g.vector(x.size(0), pipeline.mask_classes, *(getattr(a, field) for a in axes))
        return g.Resize(x, None, None, sizes, mode="linear")

    x = scores if scores.value.dtype == ir.DataType.FLOAT else scores.to(FLOAT)
    if pipeline.fit and pipeline.fit.mode == "letterbox":
        x = resized(x, "size")
        for index, axis in enumerate(axes, 2):
            x = g.Gather(x, g.range(axis.resized) - axis.start, axis=index)
    x = resized(x, "length")
    if pipeline.mask_classes == 1:
        return (g.Squeeze(x, [1]) > pipeline.mask_threshold).to(INT32)
    return g.ArgMax(x, axis=1, keepdims=0).to(INT32)
