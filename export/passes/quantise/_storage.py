"""Stores the weight of a layer that computes in floats as 8-bit codes, for a smaller file.

ONNX Runtime folds a Cast and a Mul when it loads the file, whereas it would run a DQ each time.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...graph._marks import MODULE_KEY, STORED_KEY, layer_name
from ...graph._nodes import add_initializer, node_like, op_type, required_input
from ._grid import codes, storable
from ._layers import Layer


def store_as_codes(layer: Layer) -> None:
    node, weight, name = layer.node, layer.weight, layer_name(layer.node)
    graph, old = node.graph, required_input(node, 1)
    assert graph is not None
    others = tuple(axis for axis in range(weight.ndim) if axis != layer.axis)
    steps = storable(np.abs(weight).max(others, keepdims=True) / 127, np.float32)
    small = add_initializer(graph, f"{name}.weight.q", codes(weight / steps, np.int8))
    cast = node_like(small, "Cast", [small], {"to": int(ir.DataType.FLOAT)}, ir.DataType.FLOAT)
    wide = cast.outputs[0]
    scale = node_like(wide, "Mul", [wide, add_initializer(graph, f"{name}.weight.step", steps)])
    cast.metadata_props.update({MODULE_KEY: name, STORED_KEY: "1"})
    scale.metadata_props[MODULE_KEY] = name
    graph.insert_before(node, [cast, scale])
    node.replace_input_with(1, scale.outputs[0])
    if not old.uses():
        graph.initializers.pop(old.name or "", None)


def stored_codes(model: ir.Model) -> Iterator[ir.Value]:
    """Those of each such weight, as floats."""
    for node in [node for node in model.graph if op_type(node) == "Cast"]:
        if STORED_KEY in node.metadata_props:
            yield node.outputs[0]
