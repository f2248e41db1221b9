"""Evens out the channels of one value alone, where no stretch of layers can take the factors.

A layer norm takes a factor and a shift into its own weight and bias. Elsewhere it costs a Mul.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graph._nodes import attribute, op_type, optional_input, readers, required_input, sole_reader
from ._equalise import Stretch, divide, multiplied, store
from ._layers import Layer


def norm_before(layers: Sequence[Layer]) -> ir.Node | None:
    """The layer norm whose channels these layers read, and nothing else does."""
    value, axis = layers[0].input, layers[0].input_axis
    if len(readers(value)) != len(layers) or value.is_graph_output():
        return None
    while (node := value.producer()) and op_type(node) == "Transpose":
        if not (perm := attribute(node, "perm")) or not sole_reader(value := required_input(node)):
            return None
        axis = perm[axis] - len(perm)
    if node is None or op_type(node) != "LayerNormalization" or value is not node.outputs[0]:
        return None
    channels = layers[0].groups * layers[0].matrix().shape[2]
    is_plain = all(
        v.const_value is not None and v.shape == [channels] for v in node.inputs[1:] if v
    )
    return node if axis == -1 and is_plain else None


def takes_a_shift(layer: Layer) -> bool:
    """Padding would stand for another value than before."""
    node = layer.node
    pads = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
    return not pads and node.op_type != "ConvTranspose" and layer.bias_place() is not None


def rescale_in_norm(
    norm: ir.Node, layers: Sequence[Layer], factors: np.ndarray, shift: np.ndarray
) -> None:
    """The layers' input becomes (x - shift) / factors."""
    gain, bias = (v and v.const_value.numpy() for v in (norm.inputs[1], optional_input(norm, 2)))  # type: ignore[union-attr]
    store(norm, 1, gain / factors)
    store(norm, 2, ((0 if bias is None else bias) - shift) / factors)
    changed = [layers[0].input]
    while changed[-1] is not norm.outputs[0]:
        changed.append(required_input(changed[-1].producer()))  # type: ignore[arg-type]
    for layer in layers if shift.any() else ():
        place, by_group = layer.bias_place(), shift.reshape(layer.groups, -1)
        assert place is not None
        store(*place, layer.bias() + np.einsum("goit,gi->go", layer.matrix(), by_group).ravel())
        changed += [layer.node.outputs[0]] * (place[0] is not layer.node)
    divide(Stretch(readers=list(layers)), factors)
    for value in changed:  # it is no longer what its mark says
        value.name = f"{value.name}.even"


def rescale_input(layers: Sequence[Layer], factors: np.ndarray) -> Stretch:
    """Other readers keep the old value."""
    uses, trailing = [(layer.node, 0) for layer in layers], len(layers[0].weight.shape) - 2
    divide(stretch := Stretch(readers=list(layers)), factors)
    stretch.added.append(multiplied(layers[0].input, 1 / factors, uses, trailing))
    return stretch


def rescale_output(layer: Layer, factors: np.ndarray) -> Stretch:
    """Only the conv's own output is divided, for a runtime that rounds it. A Mul undoes that."""
    value = layer.node.outputs[0]
    divide(stretch := Stretch([value], writers=[layer]), factors)
    stretch.added.append(multiplied(value, factors, readers(value), len(layer.weight.shape) - 2))
    return stretch
