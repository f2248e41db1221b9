"""The layers that multiply by a weight, seen alike whatever their operator."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph._flow import on_data
from ...graph._nodes import attribute, op_type, optional_input, required_input, sole_reader
from ._grid import Scheme

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FP8_CHANNELS = 16  # TensorRT's FP8 convolutions take multiples of this
_NARROWEST_ROW = 16  # of a table; below it, the steps take much of what the codes save


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @property
    def input(self) -> ir.Value:
        return required_input(self.node)

    @property
    def weight(self) -> np.ndarray:
        tensor = required_input(self.node, 1).const_value
        assert tensor is not None
        return tensor.numpy()

    @property
    def axis(self) -> int:
        """Of the weight's output channels."""
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB") else 1

    @property
    def input_axis(self) -> int:
        """Of the input's channels, from the end."""
        return 1 - self.weight.ndim

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def matrix(self, weight: np.ndarray | None = None) -> np.ndarray:
        """The weight, or an array of its shape, as (groups, outputs, inputs, taps)."""
        weight = np.moveaxis(self.weight if weight is None else weight, self.axis, 0)
        return weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        shape = np.moveaxis(self.weight, self.axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), 0, self.axis))

    def bias_place(self) -> tuple[ir.Node, int] | None:
        """The node and the input that hold the bias, or could."""
        if self.node.op_type != "MatMul":
            return self.node, 2
        add = sole_reader(self.node.outputs[0])
        for index, value in enumerate(add.inputs if add and op_type(add) == "Add" else ()):
            if value and value.const_value is not None and value.shape == self.weight.shape[1:]:
                assert add is not None
                return add, index
        return None

    def bias(self) -> np.ndarray:
        place, channels = self.bias_place(), self.weight.shape[self.axis]
        value = place and optional_input(*place)
        if value is None or value.const_value is None:
            return np.zeros(channels)
        return np.broadcast_to(value.const_value.numpy().ravel(), channels).astype(np.float64)


def products(model: ir.Model) -> list[ir.Node]:
    data = on_data(model)
    return [node for node in model.graph if op_type(node) in PRODUCTS and node.outputs[0] in data]


def tables(model: ir.Model) -> list[ir.Node]:
    """The look-ups of an embedding whose table nothing else reads."""
    data, found = on_data(model), []
    for node in (node for node in model.graph if op_type(node) == "Gather"):
        table = required_input(node).const_value
        if table is None or table.dtype != ir.DataType.FLOAT or len(table.shape) != 2:
            continue
        is_own = node.outputs[0] in data and sole_reader(required_input(node))
        if is_own and attribute(node, "axis", 0) == 0 and table.shape.numpy()[1] >= _NARROWEST_ROW:
            found.append(node)
    return found


def rounded_inputs(node: ir.Node) -> tuple[int, ...]:
    """The activations of a layer: none for a table, and both for a product in attention."""
    if node.op_type == "Gather":
        return ()
    return (0, 1) if required_input(node, 1).const_value is None else (0,)


def has_plain_weights(node: ir.Node) -> bool:
    """A constant fp32 weight, and nothing beside it that a `Layer` would overlook."""
    if op_type(node) not in PRODUCTS:
        return False
    weight, bias = required_input(node, 1).const_value, optional_input(node, 2)
    if weight is None or weight.dtype != ir.DataType.FLOAT:
        return False
    if bias is not None and (bias.const_value is None or len(bias.const_value.shape) > 1):
        return False
    options = attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)
    return options == (1, 1, 0) and ("Conv" in node.op_type or len(weight.shape) == 2)


def obstacle(node: ir.Node, scheme: Scheme, data: set[ir.Value]) -> str:
    """Why the target would not run this layer quantised, if it would not."""
    if node.op_type == "Gather":
        return "" if scheme.precision == "int8" else "tables are stored only in int8"
    are_activations = all(v in data and v.dtype == ir.DataType.FLOAT for v in node.inputs)
    if node.op_type == "MatMul" and are_activations:
        return ""
    if not has_plain_weights(node):
        return "it has no constant weight of its own"
    layer = Layer(node)
    if node.op_type == "ConvTranspose" and (
        scheme != Scheme("int8", "tensorrt") or layer.groups > 1
    ):
        return f"{scheme.target} has no {scheme.precision} kernel for this transposed convolution"
    is_odd = layer.groups > 1 or any(size % _FP8_CHANNELS for size in layer.weight.shape[:2])
    if scheme.precision == "fp8" and node.op_type == "Conv" and is_odd:
        return f"fp8 convolutions need one group, and channels in multiples of {_FP8_CHANNELS}"
    return ""
