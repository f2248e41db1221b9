"""Pads a quantised conv's input channels to a multiple of four, for ONNX Runtime on a CPU.

Only then does it take its direct kernel, which is twice as fast on the 3 channels of a picture.
"""

import numpy as np
import onnx_ir as ir

from ...graph._marks import MODULE_KEY, layer_name
from ...graph._nodes import (
    add_initializer,
    attribute,
    node_like,
    op_type,
    required_input,
    sole_reader,
)

_MULTIPLE = 4


def pad_channels(model: ir.Model) -> None:
    for conv in [node for node in model.graph if op_type(node) == "Conv"]:
        x, weight = required_input(conv), required_input(conv, 1)
        restore, restore_weight = x.producer(), weight.producer()
        if {op_type(restore), op_type(restore_weight)} != {"DequantizeLinear"}:
            continue
        assert restore is not None and restore_weight is not None
        small, codes = required_input(restore), required_input(restore_weight)
        quantise = small.producer()
        assert quantise is not None and codes.const_value is not None
        source, stored = required_input(quantise), codes.const_value.numpy()
        missing = -stored.shape[1] % _MULTIPLE
        # Further on, a Pad would part a pair from the integer kernel before it.
        if not (missing and source.is_graph_input() and sole_reader(x)):
            continue
        if attribute(conv, "group", 1) > 1:
            continue
        widths = np.zeros((stored.ndim, 2), np.int64)
        widths[1, 1] = missing
        pads = add_initializer(model.graph, f"{source.name}.pads", widths.T.ravel())
        pad = node_like(source, "Pad", [source, pads])
        pad.metadata_props[MODULE_KEY] = layer_name(conv)
        model.graph.insert_before(quantise, pad)
        quantise.replace_input_with(0, pad.outputs[0])
        codes.const_value = ir.tensor(padded := np.pad(stored, widths), name=codes.name)
        codes.shape = weight.shape = ir.Shape(padded.shape)
        pad.outputs[0].shape = small.shape = x.shape = None
