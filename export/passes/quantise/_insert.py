"""Writes Q/DQ nodes and rounded weights into a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph._marks import MODULE_KEY, STEP_KEY, layer_name
from ...graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    optional_input,
    required_input,
    sole_reader,
)
from ._grid import Grid, codes, storable


@dataclass
class RoundedWeight:
    codes: np.ndarray
    steps: np.ndarray  # one for each output channel
    axis: int
    bias: np.ndarray | None  # corrected

    @property
    def step_shape(self) -> list[int]:
        return [-1 if axis == self.axis else 1 for axis in range(self.codes.ndim)]

    def values(self) -> np.ndarray:
        return self.codes.astype(np.float32) * self.steps.reshape(self.step_shape)


def insert_pairs(uses: Sequence[tuple[ir.Node, int]], grid: Grid) -> None:
    """One pair for each value that these inputs read, in that value's own type."""
    restored: dict[ir.Value, ir.Value] = {}
    for reader, index in uses:
        if (value := required_input(reader, index)) not in restored:
            graph, producer = value.graph, value.producer()
            assert graph is not None and value.dtype is not None
            step = storable(grid.step, value.dtype.numpy())
            constants = _constants(graph, value.name, step, np.array(grid.zero, grid.dtype))
            small = ir.val(f"{value.name}.q", constants[1].dtype, value.shape)
            restored[value] = ir.val(f"{value.name}.dq", value.dtype, value.shape)
            pair = [
                _node("QuantizeLinear", [value, *constants], small, reader),
                _node("DequantizeLinear", [small, *constants], restored[value], reader),
            ]
            pair[0].metadata_props[STEP_KEY] = repr(float(step))
            if producer is None:
                graph.insert_before(graph[0], pair)
            else:
                graph.insert_after(producer, pair)
        reader.replace_input_with(index, restored[value])


def insert_weight(node: ir.Node, weight: RoundedWeight) -> None:
    _feed(node, 1, weight.codes, weight.steps, weight.axis)


def insert_table(node: ir.Node, table: RoundedWeight, for_cpu: bool) -> None:
    """TensorRT takes codes only through a DQ, with which a CPU would convert every row each run."""
    if not for_cpu:
        _feed(node, 0, table.codes, table.steps, 0)
        return
    graph, y, rows = node.graph, node.outputs[0], required_input(node, 1)
    assert graph is not None and y.dtype is not None
    name, dtype = layer_name(node), y.dtype
    node.replace_input_with(0, add_initializer(graph, f"{name}.weight.q", table.codes))
    steps = add_initializer(graph, f"{name}.weight.step", table.steps[:, None])
    own = _node("Gather", [steps, rows], ir.val(f"{y.name}.step", dtype), node)
    graph.insert_before(node, own)
    append_after(y, cast := node_like(y, "Cast", [y], {"to": int(dtype)}))
    wide = cast.outputs[0]
    append_after(wide, node_like(wide, "Mul", [wide, own.outputs[0]]))
    y.type = ir.TensorType(ir.DataType.INT8)


def code_look_ups(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Each Gather that `insert_table` wrote for a CPU, and its codes as floats."""
    for node in [node for node in model.graph if op_type(node) == "Gather"]:
        table, cast = required_input(node).const_value, sole_reader(node.outputs[0])
        is_codes = table is not None and table.dtype == ir.DataType.INT8
        if (
            is_codes
            and cast
            and op_type(cast) == "Cast"
            and attribute(cast, "to") == ir.DataType.FLOAT
        ):
            yield node, cast.outputs[0]


def input_step(node: ir.Node) -> np.ndarray:
    """Of a node that reads from a DQ."""
    dequantise = required_input(node).producer()
    assert dequantise is not None
    step = required_input(dequantise, 1).const_value
    assert step is not None
    return step.numpy()


def insert_bias(node: ir.Node, index: int, bias: np.ndarray, steps: np.ndarray | None) -> None:
    """With `steps` it is stored in int32, for ONNX Runtime's kernels. TensorRT wants floats."""
    assert node.graph is not None
    old = optional_input(node, index) or required_input(node)
    assert old.dtype is not None
    node.resize_inputs(max(len(node.inputs), index + 1))
    if steps is None:
        name, array = f"{layer_name(node)}.corrected_bias", bias.astype(old.dtype.numpy())
        node.replace_input_with(index, add_initializer(node.graph, name, array))
    else:
        _feed(node, index, codes(bias / steps.astype(np.float64), np.int32), steps, 0)


def _feed(node: ir.Node, index: int, stored: np.ndarray, steps: np.ndarray, axis: int) -> None:
    assert node.graph is not None
    name = f"{layer_name(node)}.{'bias' if stored.dtype == np.int32 else 'weight'}"
    small = add_initializer(node.graph, f"{name}.q", stored)
    constants = _constants(node.graph, name, steps, np.zeros(steps.shape, stored.dtype))
    restored = ir.val(f"{small.name}.dq", constants[0].dtype, small.shape)
    dequantise = _node("DequantizeLinear", [small, *constants], restored, node, axis=axis)
    node.graph.insert_before(node, dequantise)
    node.replace_input_with(index, restored)


def _constants(
    graph: ir.Graph, name: str | None, step: np.ndarray, zero: np.ndarray
) -> list[ir.Value]:
    return [
        add_initializer(graph, f"{name}.step", step),
        add_initializer(graph, f"{name}.zero", zero),
    ]


def _node(
    op: str, inputs: list[ir.Value], output: ir.Value, owner: ir.Node, **options: int
) -> ir.Node:
    node = ir.node(op, inputs, options, outputs=[output], name=output.name)
    node.metadata_props[MODULE_KEY] = layer_name(owner)
    return node
