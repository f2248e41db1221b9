"""A model that is left in NCHW runs channels-last, which is what the tensor cores take.

A region grows from each convolution, through ops that do the same in any layout. Whatever enters or
leaves it is copied, so no other op, no output and no gradient shows a change.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...spatial._layout import in_either_layout, to_channels_first, to_channels_last
from ...spatial._operand import HALVES
from .._traced import batch_norm
from ._graph import (
    DTYPE_OF,
    IS_LAST,
    emit,
    first_obstacle,
    form_of,
    is_fresh,
    is_image,
    is_last,
    layout_of,
    recognise,
    uses_of,
    value_of,
)
from ._spellings import ADDS, ADDS_IN_PLACE, POOLS, as_activation, function_of, is_identity

_CONVOLUTIONS = {F.conv2d, F.conv3d, F.conv_transpose2d, F.conv_transpose3d}
_COPIES_SAVED = 2  # for each convolution, since cuDNN changes the layout itself
_MEANS = {torch.mean, Tensor.mean}
_ANY_LAYOUT = {
    *(*_CONVOLUTIONS, *_MEANS, *ADDS, *ADDS_IN_PLACE, *POOLS, batch_norm, torch.cat, F.pad),
    *(F.interpolate, F.adaptive_avg_pool2d, F.hardsigmoid, torch.sigmoid, Tensor.sigmoid),
    *(operator.mul, operator.sub, torch.mul, Tensor.mul),
}


def use_channels_last(graph: fx.Graph) -> None:
    if any(function_of(n) in _CONVOLUTIONS and is_image(n) and is_last(n) for n in graph.nodes):
        return  # the model is channels-last, also where the trace shows a narrow resize in NCHW
    inside: set[fx.Node] = set()  # the ops
    kept: set[fx.Node] = set()  # those whose result stays channels-last
    for node in graph.nodes:
        if _starts_region(node) or _continues_region(node, kept):
            is_exposed = not all(_only_reads(user, node) for user in uses_of(node, False))
            # A resize's input is the smaller one to copy.
            if not (is_exposed and function_of(node) is F.interpolate):
                inside.add(node)
                kept.update([node] if is_image(node) and not is_exposed else [])
    leaving = {x for x in inside if is_image(x) and not (x in kept and _stays(x, inside))}
    entering = {x for node in inside for x in _activations_of(node) if x not in kept}
    convolutions = sum(function_of(node) in _CONVOLUTIONS for node in inside)
    if _COPIES_SAVED * convolutions > len(leaving) + len(entering):
        _rewrite(inside, kept, leaving)


def _rewrite(inside: set[fx.Node], kept: set[fx.Node], leaving: set[fx.Node]) -> None:
    copies: dict[tuple[fx.Node, Any], fx.Node] = {}
    for node in sorted(inside):
        node.meta[IS_LAST] = True
        is_convolution = function_of(node) in _CONVOLUTIONS
        for x in _activations_of(node):
            if x not in kept:
                dtype = form_of(node if is_convolution else x)[1]
                key = x, dtype
                if key not in copies or first_obstacle(copies[key], node):
                    copies[key] = emit(node, to_channels_last, *key, like=x)
                    copies[key].meta[DTYPE_OF] = dtype
                node.replace_input_with(x, copies[key])
        if is_convolution:
            node.update_arg(1, _weight_for(node))
        if node in leaving:
            users = [u for u in node.users if node not in kept or u in uses_of(node, False)]
            restored = emit(node.next, to_channels_first, node, like=node)
            for user in users:
                if node not in kept or user not in inside:
                    user.replace_input_with(node, restored)


def _weight_for(node: fx.Node) -> fx.Node:
    weight: Any = node.args[1]
    if _has_two_layouts(weight):
        return emit(node, to_channels_last, weight, value_of(node).dtype, like=weight)
    return emit(node, in_either_layout, weight, like=weight, is_fresh=False)


def _starts_region(node: fx.Node) -> bool:
    return function_of(node) in _CONVOLUTIONS and _takes_any_layout(node) and _has_two_layouts(node)


def _is_autocast(node: Any) -> bool:
    """Then a convolution runs on the tensor cores, and its weight is copied anyway."""
    _, dtype, device = form_of(node)
    return device.type == "cuda" and dtype in HALVES and dtype != form_of(node.args[1])[1]


def _continues_region(node: fx.Node, kept: set[fx.Node]) -> bool:
    sources = node.args[:1] if function_of(node) in ADDS_IN_PLACE else node.all_input_nodes
    return any(isinstance(x, fx.Node) and x in kept for x in sources) and _takes_any_layout(node)


def _takes_any_layout(node: fx.Node) -> bool:
    function, value = function_of(node), value_of(node)
    if function in _CONVOLUTIONS and not (
        node.args[1:] and _is_autocast(node) and _is_first(node.args[1])
    ):
        return False
    is_known = function in _ANY_LAYOUT and (is_fresh(node) or function in ADDS_IN_PLACE)
    if not (is_known or recognise(as_activation, node) or recognise(is_identity, node)):
        return False
    if function in _MEANS and isinstance(value, Tensor) and value.dim() <= 2:
        return _is_first(node)
    ranks = {value_of(x).dim() for x in (node, *node.all_input_nodes) if is_image(x)}
    is_plain = len(ranks) == 1 and (function is not batch_norm or node.kwargs["mask"] is None)
    return is_plain and is_image(node) and _is_first(node)


def _only_reads(user: fx.Node, x: fx.Node) -> bool:
    """Or is its only use, and takes its place."""
    is_alone = len(uses_of(x, False)) == 1
    if function_of(user) in ADDS_IN_PLACE:
        return user.args[0] is not x or (is_alone and _takes_any_layout(user))
    if recognise(is_identity, user) or (recognise(as_activation, user) or (None, False))[1]:
        return is_alone and _takes_any_layout(user)
    return is_fresh(user)


def _stays(x: fx.Node, inside: set[fx.Node]) -> bool:
    return inside.issuperset(uses_of(x, False))


def _activations_of(node: fx.Node) -> list[Any]:
    if function_of(node) in _CONVOLUTIONS:
        return [node.args[0]]
    return [x for x in node.all_input_nodes if is_image(x) and _has_two_layouts(x)]


def _has_two_layouts(node: fx.Node) -> bool:
    _, channels, *sides = form_of(node)[0]
    return channels > 1 and max(sides) > 1


def _is_first(node: Any) -> bool:
    strides = layout_of(node)
    return strides == sorted(strides, reverse=True)
