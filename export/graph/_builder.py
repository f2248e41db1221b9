"""Writes ONNX nodes as arithmetic: `g.Relu(x * 2.0 + y)`.

A Python int is int64 and a float is float32. NumPy values keep their type.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def _operator(op: str, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    return lambda a, b: a.builder.node(op, *((b, a) if swapped else (a, b)))


class Expr:
    """A value that operators work on. `//` is for integers from 0 up."""

    __array_ufunc__ = None  # so that NumPy leaves `array * expr` to this class

    def __init__(self, builder: "Builder", value: ir.Value) -> None:
        self.builder, self.value = builder, value

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __floordiv__, __mod__, __matmul__ = _operator("Div"), _operator("Mod"), _operator("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __invert__(self) -> "Expr":
        return self.builder.Not(self)

    def to(self, dtype: ir.DataType) -> "Expr":
        return self.builder.Cast(self, to=int(dtype))

    def size(self, axis: int) -> "Expr":
        return self.builder.Gather(self.builder.Shape(self), axis)

    def unsqueeze(self, *axes: int) -> "Expr":
        return self.builder.Unsqueeze(self, list(axes))

    def reshape(self, *sizes: Any) -> "Expr":
        return self.builder.Reshape(self, self.builder.vector(*sizes))

    def permute(self, *axes: int) -> "Expr":
        return self.builder.Transpose(self, perm=list(axes))

    def slice(self, axis: int, start: Any, stop: Any) -> "Expr":
        return self.builder.Slice(
            self, self.builder.vector(start), self.builder.vector(stop), [axis]
        )

    def clamp(self, low: Any, high: Any) -> "Expr":
        return self.builder.Min(self.builder.Max(self, low), high)


class Builder:
    """Collects `nodes`, whose names start with `prefix`. Any operator is a method."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._names = (f"{prefix}.{number}" for number in itertools.count())

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self.node, op)

    def node(self, op: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
        values = [None if x is None else self.of(x).value for x in inputs]
        outputs = [ir.val(next(self._names)) for _ in range(results)]
        name = f"{outputs[0].name}/{op}"
        self.nodes.append(ir.node(op, values, attributes, outputs=outputs, name=name))
        found = [Expr(self, value) for value in outputs]
        return found[0] if results == 1 else found

    def of(self, x: Any) -> Expr:
        if isinstance(x, Expr | ir.Value):
            return x if isinstance(x, Expr) else Expr(self, x)
        array = np.asarray(x)
        if array.dtype == np.float64 and not isinstance(x, np.ndarray | np.generic):
            array = array.astype(np.float32)
        return self.node("Constant", value=ir.tensor(array))

    def vector(self, *numbers: Any) -> Expr:
        if all(isinstance(number, int) for number in numbers):
            return self.of(list(numbers))
        return self.Concat(*(self.of(number).unsqueeze(0) for number in numbers), axis=0)

    def range(self, count: Any) -> Expr:
        return self.Range(0, count, 1)

    def repeat(self, step: Callable[..., Sequence[Expr]], *state: Expr) -> list[Expr]:
        """A Loop of one turn or more. `step(*state)` gives whether to go on, and the state."""
        outer, self.nodes = self.nodes, []
        inputs = [ir.val(next(self._names), dtype, ir.Shape([])) for dtype in (INT64, BOOL)]
        inputs += [ir.val(next(self._names)) for _ in state]
        outputs = [self.Identity(x).value for x in step(*map(self.of, inputs[2:]))]
        body = ir.Graph(inputs, outputs, nodes=self.nodes, name=next(self._names))
        self.nodes = outer
        found = self.node("Loop", None, True, *state, results=len(state), body=body)
        return found if len(state) > 1 else [found]

    def replace(self, node: ir.Node, *results: Expr) -> None:
        """Puts the nodes in the place of `node`, whose outputs' names the results take."""
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.nodes, node.outputs, [x.value for x in results]
        )
