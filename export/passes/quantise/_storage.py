"""Stores the weight of a layer that computes in floats as 8-bit codes, for a smaller file.

ONNX Runtime folds a Cast and a Mul when it loads the file, whereas it would run a DQ each time.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ...graph._marks import MODULE_KEY, STORED_KEY, layer_name
from ...graph._nodes import add_initializer, node_like, op_type
from ._insert import RoundedWeight, insert_bias
from ._layers import Layer


def store_as_codes(node: ir.Node, weight: RoundedWeight) -> None:
    graph, name = node.graph, layer_name(node)
    assert graph is not None
    if weight.bias is not None and (place := Layer(node).bias_place()):
        insert_bias(*place, weight.bias, None)
    small = add_initializer(graph, f"{name}.weight.q", weight.codes)
    steps = weight.steps.reshape(weight.step_shape)
    cast = node_like(small, "Cast", [small], {"to": int(ir.DataType.FLOAT)}, ir.DataType.FLOAT)
    wide = cast.outputs[0]
    scale = node_like(wide, "Mul", [wide, add_initializer(graph, f"{name}.weight.step", steps)])
    cast.metadata_props.update({MODULE_KEY: name, STORED_KEY: "1"})
    scale.metadata_props[MODULE_KEY] = name
    graph.insert_before(node, [cast, scale])
    node.replace_input_with(1, scale.outputs[0])


def stored_codes(model: ir.Model) -> Iterator[ir.Value]:
    """Those of each such weight, as floats."""
    for node in [node for node in model.graph if op_type(node) == "Cast"]:
        if STORED_KEY in node.metadata_props:
            yield node.outputs[0]
