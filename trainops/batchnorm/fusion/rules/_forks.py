"""A tensor that goes into a `cat` and elsewhere too: one kernel of ours adds its two gradients."""

import operator
from typing import Any

from torch import fx

from ...spatial._merge import Resize, fork, join
from ...spatial._operand import Operand
from ._graph import emit, stays_unchanged, uses_of


def find_forks(graph: fx.Graph) -> list[tuple[Any, int]]:
    """Each join, with the place of such a term. Once layers are fused, their uses are hidden."""
    joins: Any = graph.find_nodes(op="call_function", target=join)
    return [
        (node, place)
        for node in joins
        for place, x in enumerate(node.args[0])
        if x.target is not Resize and len(uses_of(x, False)) == 2 and stays_unchanged(x)
    ]


def insert_fork(node: Any, place: int) -> None:
    term = node.args[0][place]
    reader, x = (term, term.args[0]) if term.target is Operand else (node, term)
    users = uses_of(x, False)
    pair = emit(x.next, fork, x)
    own, others = (emit(pair.next, operator.getitem, pair, index, like=x) for index in (0, 1))
    for user in users:
        user.replace_input_with(x, own if user is reader else others)
