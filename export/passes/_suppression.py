"""Greedy non-maximum suppression with fixed shapes, in operators that TensorRT builds.

A box is kept if no kept box with a higher score overlaps it. With `over` as the upper triangle of
overlaps, that is the fixed point of `keep = (keep @ over) < 0.5`. A loop takes a few hundred
candidates at a time until none is left or the result is full, so nothing else cuts any off.
"""

import numpy as np
import onnx_ir as ir

from ..graph._builder import FLOAT, Builder, Expr
from ..graph._nodes import attribute, op_type

NONE = -3e38  # the score of no candidate
MOST_KEPT = 3000  # TensorRT's TopK ends at 3,840
DRAFT_DOMAIN = "trainops.draft"
_AT_A_TIME, _ROUNDS = 256, 8


def top(g: Builder, scores: Expr, count: int) -> tuple[Expr, Expr]:
    """TopK along the last axis, which may be shorter: the rest then has a score of NONE."""
    padded = g.Pad(scores, [0, count], NONE, [-1])
    found, places = g.TopK(padded, [count], results=2)
    return found, g.Min(places, scores.size(-1) - 1)


def boxes_at(g: Builder, boxes: Expr, places: Expr) -> Expr:
    return g.GatherElements(boxes, g.Expand(places.unsqueeze(2), [1, 1, 4]), axis=1)


def suppress(
    g: Builder, boxes: Expr, scores: Expr, groups: Expr, iou: float, limit: int
) -> tuple[Expr, Expr]:
    """The scores and places of up to `limit` candidates of each sample, the best first.

    `boxes` are (batch, candidates, 4) corners. Only boxes of the same group suppress each other.
    """
    if iou >= 1:
        return top(g, scores, limit)
    is_later = np.triu(np.ones((_AT_A_TIME, _AT_A_TIME), np.float32), 1)
    last = scores.size(1) - 1

    def take_more(left: Expr, kept: Expr, kept_places: Expr) -> list[Expr]:
        new, taken = g.TopK(left, [_AT_A_TIME], results=2)
        places = g.Concat(kept_places, g.Min(taken, last), axis=1)
        group = g.GatherElements(groups, places, axis=1)
        alike = g.Equal(group.unsqueeze(2), _newest(group, 1).unsqueeze(1))
        over = (_overlaps(g, boxes_at(g, boxes, places), iou) & alike).to(FLOAT)
        beaten = (kept > NONE).to(FLOAT).unsqueeze(1) @ over.slice(1, 0, limit)
        alive = g.Relu((new > NONE).to(FLOAT).unsqueeze(1) - beaten)
        among_new = _newest(over, 1) * is_later
        keep = before = alive
        for _ in range(_ROUNDS):  # unrolled, as each turn of a loop makes the host wait
            before, keep = keep, g.Relu(alive - keep @ among_new)
        # All are settled up to the first that still changed. The others wait for the next turn.
        changed = g.Abs(keep - before)
        waits = g.Squeeze(changed @ is_later + changed, [1]) > 0.5
        left = g.ScatterElements(left, taken, g.Where(waits, new, NONE), axis=1)
        new = g.Where((g.Squeeze(keep, [1]) > 0.5) & ~waits, new, NONE)
        kept, order = g.TopK(g.Concat(kept, new, axis=1), [limit], results=2)
        goes_on = (g.ReduceMax(left, [1]) > NONE) & ~(g.ReduceMin(kept, [1]) > NONE)
        return [g.any(goes_on), left, kept, g.GatherElements(places, order, axis=1)]

    shape = g.vector(scores.size(0), limit)
    padded = g.Pad(scores, [0, 0, 0, _AT_A_TIME], NONE)
    _, kept, places = g.repeat(take_more, padded, g.Expand(NONE, shape), g.Expand(0, shape))
    return kept, places


def _newest(x: Expr, axis: int) -> Expr:
    return x.slice(axis, -_AT_A_TIME, 2**31 - 1)


def _overlaps(g: Builder, boxes: Expr, iou: float) -> Expr:
    """Of each box with each of the newest."""
    left, upper, right, lower = g.Split(boxes, axis=2, num_outputs=4, results=4)

    def across(x: Expr) -> Expr:
        return _newest(x, 1).permute(0, 2, 1)

    def shared(low: Expr, high: Expr) -> Expr:
        return g.Relu(g.Min(high, across(high)) - g.Max(low, across(low)))

    area, both = (right - left) * (lower - upper), shared(left, right) * shared(upper, lower)
    return both > (area + across(area) - both) * iou


def expand_drafts(model: ir.Model) -> None:
    """Writes out the suppression that a traced network only names, as that of its proposals."""
    drafts = [node for node in model.graph if op_type(node) == f"{DRAFT_DOMAIN}.Suppress"]
    for number, node in enumerate(drafts):
        g = Builder(f"trainops.proposals{number}")
        boxes, scores, groups = map(g.of, node.inputs)
        limits = attribute(node, "iou"), attribute(node, "limit")
        kept, places = suppress(g, boxes, g.Where(scores < 0.0, NONE, scores), groups, *limits)
        g.replace(node, g.Max(kept, -1.0), places)
    model.opset_imports.pop(DRAFT_DOMAIN, None)
