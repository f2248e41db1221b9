"""Autocast resizes in fp32. Where all that read a result cast it, it can be made in their dtype."""

from typing import Any

import torch
from torch import fx

from ...spatial._operand import HALVES
from ._graph import PRODUCERS, form_of, uses_of
from ._spellings import ADDS_IN_PLACE, function_of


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
