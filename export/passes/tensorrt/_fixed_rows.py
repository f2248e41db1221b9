"""NonZero and NonMaxSuppression with fixed shapes, for a TensorRT that has no others.

Each gives as many rows as it ever could, with the real ones first. What follows must treat each row
on its own, so that the padding changes no real one. Outputs stay padded, beside their count.
"""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from ...core._errors import ExportError
from ...graph._builder import BOOL, FLOAT, INT32, INT64, Builder, Expr
from ...graph._nodes import attribute, op_type, optional_input, required_input
from ...report import PaddedOutput
from .._suppression import MOST_KEPT, NONE, suppress

SELECTIONS = ("NonZero", "NonMaxSuppression")
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Clip", "Where", "Cast", "Identity", "Neg"),
    *("Abs", "Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Relu", "Floor", "Ceil", "Round", "Not"),
    *("And", "Or", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_MOVING = ("Cast", "Identity", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape")
_ALONG_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "ArgMax": 0, "ArgMin": 0}
_REDUCTIONS = ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ArgMax", "ArgMin")


@dataclass(frozen=True)
class _Rows:
    axis: int  # from the end, which broadcasting keeps
    count: ir.Value
    are_places: bool = True  # as a selection gave them, so none counts from the end


def fix_rows(model: ir.Model) -> tuple[list[PaddedOutput], list[str]]:
    """Returns the outputs that are padded now, and notes."""
    fixer = _Fixer(model.graph)
    for number, node in enumerate(list(model.graph)):
        fixer.visit(Builder(f"trainops.rows{number}"), node)
    return fixer.add_counts(), fixer.notes


class _Fixer:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.notes = graph, list[str]()
        self.rows: dict[ir.Value | None, _Rows] = {}

    def visit(self, g: Builder, node: ir.Node) -> None:
        op, padded = (
            op_type(node),
            {i: self.rows[x] for i, x in enumerate(node.inputs) if x in self.rows},
        )
        bodies = (
            a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH
        )
        if any(x in self.rows for body in bodies for n in body.all_nodes() for x in n.inputs):
            _refuse(node)
        if op == "Gather" and len(padded) == 2 and padded[1].are_places:
            rank = _rank(node, node.inputs[0])
            if attribute(node, "axis", 0) % rank - rank == padded[0].axis:
                del padded[0]  # real places pick real rows
        if len({rows.count for rows in padded.values()}) > 1:
            _refuse(node)
        if op == "NonZero":
            self._nonzero(g, node)
        elif op == "NonMaxSuppression":
            self._nms(g, node)
        elif op == "ScatterND" and padded:
            self._scatter(g, node, padded)
        elif op == "Slice" and padded and (end := _kept_rows(node, padded)) is not None:
            count = g.Min(padded[0].count, end)
            self.graph.insert_before(node, g.nodes)
            self.rows[node.outputs[0]] = replace(padded[0], count=count.value)
        elif padded:
            axis = _axis_after(node, {index: rows.axis for index, rows in padded.items()})
            (index, first), *others = padded.items()
            are_places = first.are_places and op in _MOVING and not (index or others)
            rows = _Rows(axis, first.count, are_places)
            self.rows.update(dict.fromkeys(node.outputs, rows))

    def _is_real(self, g: Builder, value: ir.Value) -> Expr:
        rows = self.rows[value]
        real = g.range(g.of(value).size(rows.axis)) < rows.count
        return real.unsqueeze(*range(1, -rows.axis)) if rows.axis < -1 else real

    def _nonzero(self, g: Builder, node: ir.Node) -> None:
        source = required_input(node)
        x = g.of(source) if source.dtype == BOOL else ~g.Equal(g.of(source).to(FLOAT), 0.0)
        x = x & self._is_real(g, source) if source in self.rows else x
        (places, count), indices = _chosen(g, x.reshape(-1)), list[Expr]()
        for axis in reversed(range(_rank(node, source))):
            indices.insert(0, (places % x.size(axis)).unsqueeze(0))
            places = places // x.size(axis)
        g.replace(node, result := g.Concat(*indices, axis=0))
        self.rows[result.value] = _Rows(-1, count.value)

    def _nms(self, g: Builder, node: ir.Node) -> None:
        boxes, scores = (g.of(value).to(FLOAT) for value in node.inputs[:2])
        limit, iou, least = (_constant(node, index) for index in (2, 3, 4))
        most, given = int(limit[0]) if limit else 0, required_input(node)
        if given.shape is not None and isinstance(given.shape[1], int):
            most = min(most, given.shape[1])
        if most > MOST_KEPT:
            self.notes.append(f"{node.name} keeps at most {MOST_KEPT:,} boxes of each class.")
        if most < 1 or (given in self.rows) != (node.inputs[1] in self.rows):
            _refuse(node)
        most, first, second = min(most, MOST_KEPT), boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
        if attribute(node, "center_point_box", 0):
            first, second = first - second / 2.0, first + second / 2.0
        boxes = g.Concat(g.Min(first, second), g.Max(first, second), axis=2)
        if least:
            scores = g.Where(scores > float(least[0]), scores, NONE)
        if given in self.rows:
            scores = g.Where(self._is_real(g, required_input(node, 1)), scores, NONE)
        classes, anchors = scores.size(1), scores.size(2)
        boxes = g.Expand(boxes.unsqueeze(1), g.vector(1, classes, 1, 1)).reshape(-1, anchors, 4)
        scores = scores.reshape(-1, anchors)  # each class as a sample of its own
        one_group = g.Expand(0, g.Shape(scores))
        kept, taken = suppress(g, boxes, scores, one_group, float(iou[0]) if iou else 0.0, most)
        places, count = _chosen(g, kept.reshape(-1) > NONE)
        columns = (
            places // most // classes,
            places // most % classes,
            g.Gather(taken.reshape(-1), places),
        )
        g.replace(node, result := g.Concat(*(column.unsqueeze(1) for column in columns), axis=1))
        self.rows[result.value] = _Rows(-2, count.value)

    def _scatter(self, g: Builder, node: ir.Node, padded: dict[int, _Rows]) -> None:
        """As in `x[mask] = y`. The padding is written to a spare row."""
        ranks = [_rank(node, value) for value in node.inputs]
        if {index: rows.axis for index, rows in padded.items()} != {1: -2, 2: -ranks[2]} or ranks[
            1
        ] != 2:
            _refuse(node)
        x, indices, updates = map(g.of, node.inputs)
        spare = g.Where(g.Equal(g.range(indices.size(1)), 0), x.size(0), 0)
        indices = g.Where(self._is_real(g, indices.value), indices, spare)
        reduction = attribute(node, "reduction", "none")
        y = g.ScatterND(
            g.Concat(x, x.slice(0, 0, 1), axis=0), indices, updates, reduction=reduction
        )
        g.replace(node, y.slice(0, 0, -1))

    def add_counts(self) -> list[PaddedOutput]:
        found, names = [], dict[ir.Value, str]()
        taken = ir.convenience.create_value_mapping(self.graph)
        for value in [value for value in self.graph.outputs if value in self.rows]:
            rows = self.rows[value]
            if rows.count not in names:
                name = "count" if "count" not in taken and not names else f"{value.name}_count"
                count = (
                    (g := Builder(f"trainops.{name}")).of(rows.count).unsqueeze(0).to(INT32).value
                )
                count.name, count.type, count.shape = name, ir.TensorType(INT32), ir.Shape([1])
                self.graph.extend(g.nodes)
                self.graph.outputs.append(count)
                names[rows.count] = name
            found.append(PaddedOutput(value.name or "", rows.axis, names[rows.count]))
            self.notes.append(
                f"In the engine, {value.name} is padded after {names[rows.count]} rows."
            )
        return found


def _chosen(g: Builder, flags: Expr) -> tuple[Expr, Expr]:
    """The places that are true, in order and then zeros, and their number."""
    size, whole = flags.size(0), flags.to(INT32)
    targets = g.Where(flags, g.CumSum(whole, 0).to(INT64) - 1, size)
    places = g.ScatterElements(g.Expand(0, g.vector(size + 1)), targets, g.range(size))
    return places.slice(0, 0, -1), g.ReduceSum(whole, keepdims=0).to(INT64)


def _axis_after(node: ir.Node, axes: dict[int, int]) -> int:
    """Where the rows lie in the node's results, given where they do in some of its inputs."""
    op, axis = op_type(node), next(iter(axes.values()))
    if op in _ELEMENTWISE and set(axes.values()) == {axis}:
        others = (x for index, x in enumerate(node.inputs) if x and index not in axes)
        if all(_rank(node, x) < -axis or (x.shape and x.shape[axis] == 1) for x in others):
            return axis
    rank = _rank(node, node.inputs[0])
    if op in ("Gather", "GatherND") and axes.keys() == {1}:
        if op == "Gather":
            return axis - (rank - 1 - attribute(node, "axis", 0) % rank)
        if axis < -1 and not attribute(node, "batch_dims", 0):
            return axis + _rank(node, node.inputs[1]) - _rank(node, node.outputs[0])
    if set(axes.values()) != {axis} or list(axes) != list(
        range(len(node.inputs) if op == "Concat" else 1)
    ):
        _refuse(node)

    if op == "Transpose":
        return list(attribute(node, "perm", range(rank)[::-1])).index(axis + rank) - rank
    if op == "Unsqueeze":
        added = _constant(node, 1)
        kept = [a for a in range(rank + len(added)) if {a, a - rank - len(added)}.isdisjoint(added)]
        return kept[axis] - rank - len(added)
    if (
        op == "Reshape"
    ):  # which only adds or drops axes of 1 around them, or keeps the rest of a row
        shape, old = _constant(node, 1), list(required_input(node).shape or ())
        behind = old[rank + axis + 1 :]
        if -1 in shape and set(old[: rank + axis]) | set(shape[: shape.index(-1)]) <= {1}:
            row = shape[shape.index(-1) + 1 :]
            if all(isinstance(n, int) for n in behind) and np.prod(behind) == np.prod(row):  # type: ignore[arg-type]
                return shape.index(-1) - len(shape)
    touched: list[int] = []
    if op in _ALONG_AXIS or op == "Gather":
        touched = [attribute(node, "axis", _ALONG_AXIS.get(op, 0))]
    elif op in ("Squeeze", "Slice", *_REDUCTIONS):
        touched = _constant(node, 3 if op == "Slice" else 1)
    touched = [a % rank - rank for a in touched]
    if not touched or axis in touched:
        _refuse(node)
    drops = op == "Squeeze" or (op in _REDUCTIONS and not attribute(node, "keepdims", 1))
    change = 1 - _rank(node, node.inputs[1]) if op == "Gather" else int(drops)
    return axis + change * sum(a > axis for a in touched)


def _kept_rows(node: ir.Node, padded: dict[int, _Rows]) -> int | None:
    """n, if the Slice is `rows[:n]`."""
    starts, ends, axes, steps = (_constant(node, index) for index in range(1, 5))
    rank = _rank(node, node.inputs[0])
    is_on_rows = list(padded) == [0] and [a % rank - rank for a in axes or [0]] == [padded[0].axis]
    return ends[0] if is_on_rows and starts == [0] and ends[0] > 0 and steps in ([], [1]) else None


def _constant(node: ir.Node, index: int) -> list:
    if (value := optional_input(node, index)) is None:
        return []
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        _refuse(node)
    return tensor.numpy().ravel().tolist()


def _rank(node: ir.Node, value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        _refuse(node)
    return len(value.shape)


def _refuse(node: ir.Node) -> NoReturn:
    raise ExportError(
        "TensorRT-RTX has no shapes that depend on the data, and padding would change what "
        f"{node.name or 'a node'} ({node.op_type}) makes of the rows of a NonZero or a "
        "NonMaxSuppression. Export a detector with --nms, or build with --tensorrt tensorrt."
    )
