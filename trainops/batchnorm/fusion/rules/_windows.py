"""Depthwise convolutions and pools get kernels of ours."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch import fx

from ...spatial._depthwise import Options, depthwise
from ...spatial._operand import HALVES
from ...spatial._pool import Window, pool
from ._graph import emit, form_of, is_image, retarget
from ._spellings import POOLS, function_of

_LARGEST_WINDOW = 27
_OF_MAX = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
_OF_AVERAGE = *_OF_MAX[:3], "ceil_mode", "count_include_pad", "divisor_override"


def rewrite_windows(graph: fx.Graph, taken: Collection[fx.Node]) -> None:
    for node in list(graph.nodes):
        if node in taken or not (node.args and is_image(node) and is_image(node.args[0])):
            continue
        if window := _window_of(node):
            retarget(node, pool, node.args[0], window)
        elif (found := _depthwise_of(node)) and form_of(node)[1] in HALVES:
            pair = emit(node, depthwise, node.args[0], *found, form_of(node)[1], False)
            retarget(node, operator.getitem, pair, 0)


def _window_of(node: fx.Node) -> Window | None:
    if function_of(node) not in POOLS:
        return None
    sides, is_max = POOLS[function_of(node)]
    given: Any = dict(zip(_OF_MAX if is_max else _OF_AVERAGE, node.args[1:], strict=False))
    given |= node.kwargs
    size, padding = _each(given["kernel_size"], sides), _each(given.get("padding", 0), sides)
    stride, ceil_mode = _each(given.get("stride") or size, sides), given.get("ceil_mode", False)
    if not (size and stride and padding) or len(form_of(node)[0]) != sides + 2:
        return None
    if is_max:
        is_plain = (
            _each(given.get("dilation", 1), sides) == (1,) * sides and type(ceil_mode) is bool
        )
    else:
        counts_all = given.get("count_include_pad", True) is True or not any(padding)
        is_plain = counts_all and not ceil_mode and given.get("divisor_override") is None
    is_plain &= math.prod(size) <= _LARGEST_WINDOW and form_of(node)[1] == form_of(node.args[0])[1]
    return Window(size, stride, padding, ceil_mode, is_max) if is_plain else None


def _depthwise_of(node: fx.Node) -> tuple[Any, Any, Options] | None:
    if function_of(node) is not F.conv2d:
        return None
    names = "weight", "bias", "stride", "padding", "dilation", "groups"
    given: Any = dict(zip(names, node.args[1:], strict=False)) | node.kwargs
    channels, inputs, size, other = form_of(given["weight"])[0]
    stride, dilation = (_each(given.get(name, 1), 2) for name in ("stride", "dilation"))
    by_name = {"valid": 0, "same": [step * (size // 2) for step in dilation]}
    padding = given.get("padding", 0)
    padding = _each(by_name[padding] if isinstance(padding, str) else padding, 2)
    is_depthwise = given.get("groups") == channels and inputs == 1 and channels % 2 == 0
    has_kernel = size == other in (3, 5) and (stride == (1, 1) or stride + dilation == (2, 2, 1, 1))
    if is_depthwise and has_kernel and padding and dilation:
        return given["weight"], given.get("bias"), Options(stride[0], padding, dilation)
    return None


def _each(value: Any, sides: int) -> Any:
    """A number for each side, or nothing if one of them is traced."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (sides // max(len(values), 1)) if {*map(type, values)} == {int} else ()
