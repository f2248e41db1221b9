"""Makes a graph fail at the sizes that break its conditions, in any runtime.

An input is reshaped to its own shape, with one more on a dynamic axis if a condition is broken.
That moves no data, and no runtime can do it. The node's name, which errors quote, is the rule.
Optimisers take it for a no-op, so passes work on a graph without it.
"""

import ast
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..core._errors import ExportError
from ._nodes import add_initializer, op_type, remove, required_input
from ._pipeline import PIXELS
from ._specs import tensor_specs
from ._terms import read_terms

_GUARD_KEY = "trainops.guard"  # on the Reshape
_BOOL, _INT, _FLOAT = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_COMPARISONS = {
    ast.Eq: ("Equal", True),
    ast.NotEq: ("Equal", False),
    ast.Lt: ("Less", True),
    ast.GtE: ("Less", False),
    ast.Gt: ("Greater", True),
    ast.LtE: ("Greater", False),
}
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "round": "Round", "trunc": "", "int": ""}


def is_guarded(model: ir.Model) -> bool:
    """Whether it has no conditions, or enforces them."""
    return not read_terms(model).conditions or bool(_guards(model))


def remove_guard(model: ir.Model) -> None:
    if guards := _guards(model):
        for node in guards:
            node.outputs[0].replace_all_uses_with(required_input(node))
            remove(node)
        passes.RemoveUnusedNodesPass()(model)


def guarded(model: ir.Model) -> ir.Model:
    """A copy that enforces the conditions in its terms, or the model itself if it does."""
    if is_guarded(model):
        return model
    model, rules = model.clone(), [condition.rule for condition in read_terms(model).conditions]
    sources, first = [x for x in model.graph.inputs if not x.is_initializer()], model.graph[0]
    # Behind a file's own resizing, the conditions are those of the network's input.
    if read_terms(model).pipeline and (pixels := _pixels(model)):
        sources, first = [pixels], min((n for n, _ in pixels.uses()), key=list(model.graph).index)
    builder = _Builder(model, sources)
    holds = reduce(lambda a, b: builder.op("And", _BOOL, a, b), map(builder.rule, rules))
    excess = builder.cast(builder.op("Not", _BOOL, holds), _INT)
    model.graph.insert_before(first, builder.take())
    for value, axis in _places(sources):
        uses = [(node, index) for node, index in value.uses() if node not in builder.own]
        on_axis = builder.constant(np.arange(len(value.shape or ())) == axis)
        shape = builder.op("Shape", _INT, value)
        shape = builder.op("Add", _INT, shape, builder.op("Mul", _INT, excess, on_axis))
        checked = builder.op("Reshape", value.dtype, value, shape)
        checked.shape, nodes = value.shape, builder.take()
        nodes[-1].name = f"This file is right only where {' and '.join(rules)}"
        nodes[-1].metadata_props[_GUARD_KEY] = "1"
        if value not in sources and (producer := value.producer()):
            model.graph.insert_after(producer, nodes)
        else:
            model.graph.insert_before(first, nodes)
        for node, index in uses:
            node.replace_input_with(index, checked)
    passes.NameFixPass()(model)
    return model


def _guards(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if _GUARD_KEY in node.metadata_props]


def _pixels(model: ir.Model) -> ir.Value | None:
    return ir.convenience.create_value_mapping(model.graph).get(PIXELS)


def _places(sources: list[ir.Value]) -> list[tuple[ir.Value, int]]:
    """Each input that has a dynamic axis, with that axis. TensorRT can only cast bytes."""
    found = []
    for value in sources:
        axes = [axis for axis, size in enumerate(value.shape or ()) if not isinstance(size, int)]
        casts = [node.outputs[0] for node, _ in value.uses() if op_type(node) == "Cast"]
        if axes and value.dtype == ir.DataType.UINT8 and casts:
            casts[0].shape = value.shape
            found.append((casts[0], axes[0]))
        elif axes:
            found.append((value, axes[0]))
    return found


class _Builder:
    """Turns a rule into nodes. Each value is a vector of one."""

    def __init__(self, model: ir.Model, sources: list[ir.Value]) -> None:
        self._graph, self._sources, self._specs = model.graph, sources, tensor_specs(sources)
        self.own: dict[ir.Node, None] = {}
        self._taken = 0

    def take(self) -> list[ir.Node]:
        """The nodes made since the last call."""
        nodes, self._taken = list(self.own)[self._taken :], len(self.own)
        return nodes

    def op(self, op: str, dtype: ir.DataType | None, *inputs: ir.Value, **options: Any) -> ir.Value:
        result = ir.val(f"trainops.guard{len(self.own)}", dtype)
        self.own[ir.node(op, inputs, options, outputs=[result], name=result.name)] = None
        return result

    def constant(self, numbers: Any) -> ir.Value:
        array = np.array(numbers, np.float64 if isinstance(numbers, float) else np.int64, ndmin=1)
        return add_initializer(self._graph, "trainops.guard", array)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", dtype, value, to=int(dtype))

    def rule(self, text: str) -> ir.Value:
        try:
            return self.cast(self._value(ast.parse(text, mode="eval").body), _BOOL)
        except (SyntaxError, LookupError, RecursionError) as error:
            raise ExportError(
                f"The graph is right only where {text[:200]}, and ONNX cannot check that. Export "
                "with those axes fixed."
            ) from error

    def _value(self, tree: ast.expr) -> ir.Value:
        match tree:
            case ast.Constant(int(number) | float(number)):
                return self.constant(number)
            case ast.Name(label):
                return self._size(label)
            case ast.UnaryOp(ast.Not(), operand):
                return self.op("Not", _BOOL, self.cast(self._value(operand), _BOOL))
            case ast.UnaryOp(ast.USub(), operand):
                return self._binary("Sub", self.constant(0), self._value(operand))
            case ast.BoolOp(kind, operands):
                parts = (self.cast(self._value(part), _BOOL) for part in operands)
                return reduce(lambda a, b: self.op(type(kind).__name__, _BOOL, a, b), parts)
            case ast.Compare(left, [relation], [right]):
                op, as_is = _COMPARISONS[type(relation)]
                result = self.op(op, _BOOL, *self._alike([self._value(left), self._value(right)]))
                return result if as_is else self.op("Not", _BOOL, result)
            case ast.BinOp(left, ast.Div() | ast.FloorDiv() | ast.Mod() as division, right):
                return self._divided(division, self._value(left), self._value(right))
            case ast.BinOp(left, other, right):
                return self._binary(_ARITHMETIC[type(other)], self._value(left), self._value(right))
            case ast.Call(ast.Name(name), arguments, []):
                return self._called(name, [self._value(argument) for argument in arguments])
        raise LookupError(ast.unparse(tree))

    def _size(self, label: str) -> ir.Value:
        spec = [spec for spec in self._specs if label in spec.shape][0]  # noqa: RUF015
        value = next(value for value in self._sources if value.name == spec.name)
        axis = self.constant(spec.shape.index(label))
        return self.op("Gather", _INT, self.op("Shape", _INT, value), axis)

    def _alike(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        dtype = _FLOAT if any(value.dtype == _FLOAT for value in values) else _INT
        return [self.cast(value, dtype) for value in values]

    def _binary(self, op: str, a: ir.Value, b: ir.Value) -> ir.Value:
        a, b = self._alike([a, b])
        return self.op(op, a.dtype, a, b)

    def _divided(self, kind: ast.operator, a: ir.Value, b: ir.Value) -> ir.Value:
        if isinstance(kind, ast.Div) or _FLOAT in (a.dtype, b.dtype):
            ratio = self._binary("Div", self.cast(a, _FLOAT), b)
            if isinstance(kind, ast.Div):
                return ratio
            whole = self.op("Floor", _FLOAT, ratio)
            rest = self._binary("Sub", a, self._binary("Mul", whole, b))
        else:
            if b.const_value is None:  # an integer division by zero ends the process
                b = self._binary("Add", b, self.op("Equal", _BOOL, b, self.constant(0)))
            rest = self._binary("Mod", a, b)
            whole = self._binary("Div", self._binary("Sub", a, rest), b)
        return rest if isinstance(kind, ast.Mod) else whole

    def _called(self, name: str, values: list[ir.Value]) -> ir.Value:
        if name in ("min", "max"):
            return reduce(lambda a, b: self._binary(name.title(), a, b), values)
        if name == "abs":
            return self.op("Abs", values[0].dtype, values[0])
        if name == "float":
            return self.cast(values[0], _FLOAT)
        if (rounding := _ROUNDINGS[name]) and values[0].dtype == _FLOAT:
            return self.cast(self.op(rounding, _FLOAT, values[0]), _INT)
        return self.cast(values[0], _INT)
