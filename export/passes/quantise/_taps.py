"""Crops the taps of a conv that read nothing but padding, as a wide dilation has on a small map.

ONNX Runtime's float kernels skip them, and its integer kernels multiply them all.
"""

import numpy as np
import onnx_ir as ir

from ...graph._nodes import add_initializer, attribute, op_type, padding, required_input
from ._layers import Layer, has_plain_weights


def crop_idle_taps(model: ir.Model) -> None:
    if not all(_is_static(value, 1) for value in model.graph.inputs):
        return  # a size that is noted inside the graph may be that of the example
    for node in model.graph:
        if op_type(node) == "Conv" and has_plain_weights(node) and _is_static(node.inputs[0], 2):
            _crop(Layer(node))


def _is_static(value: ir.Value | None, start: int) -> bool:
    shape = None if value is None else value.shape
    return shape is not None and all(isinstance(size, int) for size in shape[start:])


def _crop(layer: Layer) -> None:
    node, kernel = layer.node, np.array(layer.weight.shape[2:])
    if (pads := padding(node, tuple(kernel))) is None:
        return
    assert node.graph is not None and layer.input.shape is not None
    sizes, ones = np.array(layer.input.shape[2:]), [1] * len(kernel)
    strides, dilations = (np.array(attribute(node, key, ones)) for key in ("strides", "dilations"))
    travel = (sizes + pads.sum(0) - dilations * (kernel - 1) - 1) // strides * strides
    idle = -((travel - pads[0]) // dilations), kernel - 1 - (pads[0] + sizes - 1) // dilations
    cropped = np.clip(idle, 0, pads // dilations)  # no padding may turn negative
    first, last = cropped[0], kernel - 1 - cropped[1]
    if (first > last).any() or not cropped.any():
        return
    weight = np.ascontiguousarray(layer.weight[:, :, *map(slice, first, last + 1)])
    name = f"{required_input(node, 1).name}.cropped"
    node.replace_input_with(1, add_initializer(node.graph, name, weight))
    node.attributes.pop("auto_pad", None)
    for key, values in {
        "pads": (pads - dilations * cropped).ravel(),
        "kernel_shape": weight.shape[2:],
        "dilations": np.where(first < last, dilations, 1),
    }.items():
        node.attributes[key] = ir.AttrInt64s(key, list(map(int, values)))
