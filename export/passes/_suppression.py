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
_OUTWARDS = np.array([-1, -1, 1, 1], np.float32)  # so that one Min finds what two boxes share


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
    corners = (boxes * _OUTWARDS).permute(0, 2, 1)
    area = g.Mul(*_halves(g, g.Add(*_halves(g, corners))))
    table = g.Concat(corners, area, groups.to(FLOAT).unsqueeze(1), axis=1)
    padded = g.Pad(table, [0, 0, 0, 0, 0, _AT_A_TIME])

    # A runtime on a GPU spends longer on launching each of these operators than on running it.
    def take_more(left: Expr, kept: Expr, kept_places: Expr) -> list[Expr]:
        new, taken = g.TopK(left, [_AT_A_TIME], results=2)
        places, rated = (g.Concat(*pair, axis=2) for pair in ((kept_places, taken), (kept, new)))
        over = _overlaps(g, g.GatherElements(padded, g.Expand(places, [1, 6, 1]), axis=2), iou)
        old, fresh = g.Split((rated > NONE).to(FLOAT), [limit, _AT_A_TIME], axis=2, results=2)
        by_old, by_new = g.Split(over, [limit, _AT_A_TIME], axis=1, results=2)
        alive = g.Relu(fresh - old @ by_old)
        among_new = by_new * is_later * alive.reshape(0, -1, 1)
        free = before = alive
        for _ in range(_ROUNDS):  # unrolled, as each turn of a loop makes the host wait
            before, free = free, g.HardSigmoid(free @ among_new, alpha=-1.0, beta=1.0)
        # All are settled up to the first that still changed. The others wait for the next turn.
        waits = g.Abs((free - before) * alive) @ (is_later + np.eye(_AT_A_TIME, dtype=np.float32))
        left = g.ScatterElements(left, taken, g.Where(waits > 0.5, new, NONE), axis=2)
        new = g.Where(free * alive - waits > 0.5, new, NONE)
        kept, order = g.TopK(g.Concat(kept, new, axis=2), [limit], results=2)
        wanted = g.Where(kept.slice(2, limit - 1, limit) > NONE, NONE, left)
        goes_on = g.ReduceMax(wanted, keepdims=0) > NONE
        return [goes_on, left, kept, g.GatherElements(places, order, axis=2)]

    shape = g.vector(scores.size(0), 1, limit)
    # In the other order, TensorRT-RTX fails on the scatter.
    left = g.Pad(scores.unsqueeze(1), [0, 0, 0, 0, 0, _AT_A_TIME], NONE)
    _, kept, places = g.repeat(take_more, left, g.Expand(NONE, shape), g.Expand(0, shape))
    return g.Squeeze(kept, [1]), g.Min(g.Squeeze(places, [1]), scores.size(1) - 1)


def _overlaps(g: Builder, table: Expr, iou: float) -> Expr:
    """1 where a box overlaps one of the newest of its group. Each is a column of the `table`."""
    columns, rows = table.slice(2, -_AT_A_TIME, 2**31 - 1).unsqueeze(2), table.unsqueeze(3)
    (corners, area, group), (new_corners, new_area, new_group) = (
        g.Split(x, [4, 1, 1], axis=1, results=3) for x in (rows, columns)
    )
    shared = g.Relu(g.Add(*_halves(g, g.Min(corners, new_corners))))
    both = g.Mul(*_halves(g, shared))
    over = (both > (area + new_area - both) * iou) & g.Equal(group, new_group)
    return g.Squeeze(over.to(FLOAT), [1])


def _halves(g: Builder, x: Expr) -> list[Expr]:
    return g.Split(x, axis=1, num_outputs=2, results=2)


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
