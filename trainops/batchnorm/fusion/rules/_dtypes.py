"""Autocast resizes in fp32, but in Dynamo's trace a resize keeps its dtype. So that of all that
follows from it is known only when the graph runs."""

from typing import Any

import torch
from torch import fx

from ...spatial._operand import HALVES
from .._traced import batch_norm
from ._graph import DTYPE_OF, PRODUCERS, form_of, name_of, recognise, uses_of, value_of
from ._spellings import ADDS_IN_PLACE, POOLS, as_activation, function_of, is_identity


def mark_unknown_dtypes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if (
            getattr(value_of(node), "dtype", None) not in HALVES
            and type(value_of(node)) is not tuple
        ):
            continue
        if (source := _same_dtype_as(node)) is not None:
            node.meta.update({k: v for k, v in source.meta.items() if k == DTYPE_OF})
        elif name_of(node).startswith(("interpolate", "upsample")) or (
            function_of(node) not in PRODUCERS
            and any(DTYPE_OF in x.meta for x in node.all_input_nodes)
        ):
            node.meta[DTYPE_OF] = node.name


def _same_dtype_as(node: fx.Node) -> Any:
    if node.target is batch_norm:
        return node.kwargs["x"]
    found = recognise(as_activation, node)
    keeps_it = function_of(node) in (*ADDS_IN_PLACE, *POOLS) or recognise(is_identity, node)
    return node.args[0] if node.args and (keeps_it or (found and found[0].slopes is None)) else None


def read_as(node: fx.Node) -> torch.dtype | None:
    """The half precision to which all its readers cast it, if there is one."""
    dtypes = {_cast_by(user, node) for user in uses_of(node, False)}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= {*HALVES} else None


def _cast_by(user: fx.Node, x: fx.Node) -> Any:
    if convolves(user, x) or (function_of(user) in ADDS_IN_PLACE and user.args[0] is not x):
        return form_of(user)[1]
    return read_as(user) if function_of(user) is torch.cat and "out" not in user.kwargs else None


def convolves(user: fx.Node, x: fx.Node) -> bool:
    is_input = user.args[:1] == (x,) and x not in (*user.args[1:], *user.kwargs.values())
    return function_of(user) in PRODUCERS and is_input
