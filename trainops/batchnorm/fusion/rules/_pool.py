"""max_pool(f(bn(x))): where f never falls, each window's winner can be picked from x itself."""

from ...stages._activations import can_be_pooled
from ._graph import recognise, uses_of
from ._match import Match
from ._spellings import as_pool


def take_pool(own: Match) -> None:
    activation = own.call.activation
    if own.call.residual is not None or activation.is_identity() or not can_be_pooled(activation):
        return
    # What reads the size of an unpooled value needs that value.
    if any(len(uses_of(node)) != 1 for node in (own.node, *own.taken)):
        return
    node = own.next_use()
    pool = node and recognise(as_pool, node)
    if node and pool and len(uses_of(own.end)) == 1 and own.is_clear(own.node, node):
        own.take(node, "max_pool", pool=pool)
