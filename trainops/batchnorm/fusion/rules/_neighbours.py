"""What a layer leaves to kernels of ours before and after it: its moments, and its output."""

import operator
from typing import Any

from torch import fx

from ...spatial._depthwise import depthwise
from ...spatial._merge import Resize, add, join
from ...spatial._operand import can_be_deferred
from ...spatial._pool import pool
from ...stages._activations import LINEAR
from .. import _run
from ._graph import emit, first_obstacle, stays_unchanged, uses_of
from ._match import Match
from ._merges import EXTENDS

_READERS = add, join, Resize, pool, depthwise


def take_moments(matches: list[Match]) -> None:
    """From the depthwise convolution that makes x, or from the `cat` that x extends."""
    known: dict[Any, fx.Node] = {}
    extended = {own.call.x.meta.get(EXTENDS) for own in matches}
    for own in matches:
        call, x = own.call, own.call.x
        is_changed = call.convolution or call.activation.comes_first or call.mask is not None
        is_whole = own.place is own.node and own.host is None and call.pool is None
        if is_changed or not (call.batch_statistics and is_whole and stays_unchanged(x)):
            continue
        if x.target is operator.getitem and (pair := x.args[0]).target is depthwise:
            pair.update_arg(len(pair.args) - 1, True)
            known[x] = emit(x, operator.getitem, pair, 1)
        elif x not in known and (x in extended or EXTENDS in x.meta):
            known[x] = emit(own.node, _run.extend_moments, x, known.get(x.meta.get(EXTENDS)))
        own.call = call._replace(own_moments=known.get(x))


def can_defer(own: Match) -> bool:
    """Whether all that reads its output can normalise x as it loads."""
    call, readers = own.call, uses_of(own.end, False)
    is_bare = call.residual is None and call.pool is None and call.mask is None and own.host is None
    if not (is_bare and can_be_deferred(call.activation) and readers):
        return False
    if not all(r.target in _READERS and own.end not in r.args[1:] for r in readers):
        return False
    # A depthwise convolution reads some values twice. With a curve, that costs more than it saves.
    if call.activation.curve != LINEAR and any(r.target is depthwise for r in readers):
        return False
    is_private = call.convolution is not None or stays_unchanged(call.x)
    return is_private or first_obstacle(own.node, max(readers), own.taken) is None
