"""Pads a depthwise conv's channels to a multiple of 16, for ONNX Runtime on a CPU.

Its integer kernel is three times as slow on others. The convs around it write and read zeros there.
"""

import numpy as np
import onnx_ir as ir

from ...graph._nodes import op_type, optional_input, set_attributes
from ._equalise import store
from ._gates import GATES, channels_of
from ._layers import Layer, has_plain_weights

_MULTIPLE = 16
_BY_CHANNEL = (*GATES, "Relu", "Clip", "LeakyRelu", "GlobalAveragePool", "MaxPool", "AveragePool")


def pad_depthwise(model: ir.Model) -> None:
    for node in model.graph:
        if not (_is_conv(node) and Layer(node).is_depthwise):
            continue
        missing = -(channels := Layer(node).groups) % _MULTIPLE
        if 0 < 3 * missing <= channels and (values := _connected(node.outputs[0], channels)):
            _pad(values, missing)


def _is_conv(node: ir.Node) -> bool:
    return op_type(node) == "Conv" and has_plain_weights(node)


def _connected(start: ir.Value, channels: int) -> list[ir.Value]:
    """The values that have the same channels. Empty unless plain convs bound them all."""
    values = [start]
    for value in values:
        producer = value.producer()
        if producer is None or value.is_graph_output() or channels_of(value) != channels:
            return []
        for node in (producer, *(reader for reader, _ in value.uses())):
            if node.graph is not start.graph:
                return []
            if _is_conv(node) and Layer(node).groups == 1:
                continue
            if op_type(node) in ("Add", "Mul"):
                inputs = node.inputs
            elif op_type(node) in _BY_CHANNEL or (_is_conv(node) and Layer(node).is_depthwise):
                inputs = node.inputs[:1]
            else:
                return []
            values += [v for v in dict.fromkeys((*inputs, *node.outputs)) if v and v not in values]
    return values if len({len(value.shape or ()) for value in values}) == 1 else []


def _pad(values: list[ir.Value], missing: int) -> None:
    def padded(array: np.ndarray, axis: int) -> np.ndarray:
        return np.pad(array, [(0, missing * (other == axis)) for other in range(array.ndim)])

    for value in values:
        for reader, _ in list(value.uses()):
            if _is_conv(reader) and Layer(reader).groups == 1:
                store(reader, 1, padded(Layer(reader).weight, 1))
        if (writer := value.producer()) and _is_conv(writer):
            layer = Layer(writer)
            if optional_input(writer, 2):
                store(writer, 2, padded(layer.bias(), 0))
            store(writer, 1, padded(layer.weight, 0))
            if layer.groups > 1:
                set_attributes(writer, group=layer.groups + missing)
        assert value.shape is not None
        value.shape = ir.Shape([value.shape[0], channels_of(value) + missing, *value.shape[2:]])
        value.name = f"{value.name}.padded"  # it is no longer what its mark says
