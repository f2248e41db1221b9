"""What the rules need to know of a graph: its values, and which nodes change none of them."""

import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ....runtime import _dynamo_private as dynamo
from ...spatial._layout import in_either_layout
from .._traced import batch_norm
from ._spellings import ADDS, POOLS, as_activation, function_of, is_identity

PRODUCERS = {
    *(F.conv1d, F.conv2d, F.conv3d, F.linear),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}
# In a node's meta: it runs channels-last whatever the trace shows; it is ours, and allocates.
IS_LAST, _IS_FRESH = "trainops_is_last", "trainops_is_fresh"
DTYPE_OF = "trainops_dtype_of"  # where a rule has changed that of the trace
# These read their inputs, and return memory of their own.
_ALLOCATING = {
    *PRODUCERS,
    *ADDS,
    *POOLS,
    *(batch_norm, F.hardsigmoid, F.adaptive_avg_pool2d, F.interpolate, F.pad),
    *(torch.cat, torch.mean, torch.mul, torch.sigmoid, Tensor.mean, Tensor.sigmoid, Tensor.mul),
    *(operator.mul, operator.sub, operator.truediv),
}
# These only read them too, but may return a view.
_VIEWING = {
    *(operator.getitem, torch.flatten, torch.chunk, torch.split, Tensor.chunk, Tensor.split),
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unsqueeze, Tensor.expand_as),
    *(Tensor.permute, Tensor.transpose, Tensor.contiguous, Tensor.to, Tensor.float),
    in_either_layout,
}
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parents[2]))


def value_of(node: Any) -> Any:
    """The fake tensor, or other value, that it had in the trace."""
    return node.meta.get("example_value")


def form_of(node: Any) -> tuple[Any, ...]:
    """The guards keep sizes that met in one op equal, so those of the trace can stand for all."""
    value = value_of(node)
    return tuple(map(dynamo.hint, value.shape)), node.meta.get(DTYPE_OF, value.dtype), value.device


def layout_of(node: Any) -> list[int]:
    value = value_of(node)
    sides = zip(map(dynamo.hint, value.shape), map(dynamo.hint, value.stride()), strict=True)
    return [stride for size, stride in sides if size > 1]


def is_image(node: Any) -> bool:
    value = value_of(node) if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.dim() in (4, 5) and value.is_floating_point()


def is_last(node: fx.Node) -> bool:
    """Whether an image is channels-last, and could have been otherwise."""
    _, channels, *sides = form_of(node)[0]
    is_shown = channels > 1 and max(sides) > 1 and dynamo.hint(value_of(node).stride(1)) == 1
    return is_shown or IS_LAST in node.meta


def emit(
    before: fx.Node, function: Any, *args: Any, like: Any = None, is_fresh: bool = True
) -> Any:
    """A call that changes no input. Its value in the trace is that of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta["stack_trace"] = before.meta.get("stack_trace")
    node.meta["example_value"] = like and value_of(like)
    node.meta.update({_IS_FRESH: True} if is_fresh else {})
    node.meta.update({DTYPE_OF: like.meta[DTYPE_OF]} if like and DTYPE_OF in like.meta else {})
    return node


def retarget(node: fx.Node, function: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
    node.meta[_IS_FRESH] = True


def recognise(spelling: Any, node: fx.Node) -> Any:
    return spelling(function_of(node), node.args[1:], node.kwargs) if node.args else None


def is_size(node: fx.Node) -> bool:
    """Where sizes are symbolic, nodes read them and compute with them."""
    return node.op != "output" and isinstance(value_of(node), torch.SymInt | torch.Size | int)


def uses_of(node: fx.Node, with_sizes: bool = True) -> list[fx.Node]:
    return [user for user in node.users if with_sizes or not is_size(user)]


def is_fresh(node: fx.Node) -> bool:
    """Whether nothing else shares its memory when it is made."""
    if (found := recognise(as_activation, node)) is not None:
        source: Any = node.args[0]
        return not found[1] or (is_fresh(source) and len(uses_of(source, False)) == 1)
    if function_of(node) is F.hardsigmoid and any((*node.args[1:], *node.kwargs.values())):
        return False  # in place
    is_allocating = function_of(node) in _ALLOCATING and "out" not in node.kwargs
    return is_allocating or _IS_FRESH in node.meta


def stays_unchanged(node: fx.Node) -> bool:
    """Whether nothing can write to it, in this graph or after it."""
    return is_fresh(node) and all(is_fresh(user) for user in uses_of(node, False))


def first_obstacle(start: fx.Node, end: fx.Node, ignored: Iterable[fx.Node] = ()) -> fx.Node | None:
    """The first node between the two that might write to a tensor, or switch a mode."""
    for node in between(start, end):
        is_reader = function_of(node) in _VIEWING or recognise(is_identity, node)
        if not (is_reader or is_size(node) or is_fresh(node) or node in ignored):
            return node
    return None


def between(start: fx.Node, end: fx.Node) -> Iterator[fx.Node]:
    while (start := start.next) is not end:
        if start.op not in ("placeholder", "get_attr"):
            yield start


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).strip("_")


def line_of(node: fx.Node) -> str:
    return users_line(re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or ""))


def users_line(stack: Iterable[tuple[str, Any]]) -> str:
    """The innermost place outside torch and trainops."""
    own = [(file, line) for file, line in stack if not file.startswith((*_LIBRARIES, "<trainops"))]
    return "{}:{}".format(*own[-1]) if own else ""
