"""The two sides of a residual sum, which often reach much further than the sum itself."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..graph._nodes import op_type, sole_reader
from ._observe import Seen


def _summands(result: ir.Value) -> Iterator[ir.Value]:
    """Of the sum that makes `result`, with or without a ReLU: those that nothing else reads."""
    node = result.producer()
    if node and op_type(node) == "Relu" and (source := node.inputs[0]) and sole_reader(source):
        node = source.producer()
    if node and op_type(node) == "Add":
        yield from (value for value in node.inputs if value and sole_reader(value))


def forget_what_relu_removes(model: ir.Model, seen: dict[ir.Value, Seen]) -> None:
    """Below minus the most that the other side can add, a summand's value no longer matters."""
    for relu in (node for node in model.graph if op_type(node) == "Relu"):
        for value in _summands(relu.outputs[0]):
            add = sole_reader(value)
            assert add is not None
            other = add.inputs[add.inputs[0] is value]
            if value in seen and other in seen and seen[value].shape == seen[other].shape:
                most = seen[other].high.clip(0) * (1 + seen[other].spread) * seen[other].headroom
                seen[value] = seen[value].clipped(-most, np.inf)
