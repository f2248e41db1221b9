"""x * f(mean(x)): x has two gradients, which one kernel can add. Both nodes keep their places."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._run import excite, squeeze
from ._graph import retarget, value_of
from ._spellings import function_of

_PLANES = (2, 3), (3, 2), (-2, -1), (-1, -2)


def rewrite_squeeze_excite(graph: fx.Graph) -> None:
    """A mean that has no product gains too: torch's would send its gradient channels-first."""
    means = {}  # by their input
    for node in graph.nodes:
        if _is_mean(node):
            means[node.args[0]] = node
            retarget(node, squeeze, node.args[0], node.target is F.adaptive_avg_pool2d)
        elif _is_product(node) and (found := [x for x in node.args if x in means]):
            x, mean = found[0], means.pop(found[0])
            is_x_first = node.args[0] is x
            retarget(node, excite, x, node.args[is_x_first], mean, is_x_first)


def _is_mean(node: fx.Node) -> bool:
    function, options = function_of(node), node.args[1:]
    if function is F.adaptive_avg_pool2d:
        is_over_planes = not node.kwargs and options in ((1,), ((1, 1),), ([1, 1],))
    elif function in (torch.mean, Tensor.mean):
        given = dict(zip(("dim", "keepdim"), options, strict=False)) | node.kwargs
        is_over_planes = any(
            given in ({"dim": d, "keepdim": True}, {"dim": [*d], "keepdim": True}) for d in _PLANES
        )
    else:
        return False
    return is_over_planes and bool(node.args) and value_of(node.args[0]).dim() == 4


def _is_product(node: fx.Node) -> bool:
    is_product = function_of(node) in (operator.mul, torch.mul, Tensor.mul) and not node.kwargs
    return is_product and all(
        isinstance(x, fx.Node) and isinstance(value_of(x), Tensor) for x in node.args
    )
