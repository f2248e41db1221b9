"""f(bn(x)) and bn(f(x)): the kernels apply f to each value as they write or read it."""

from typing import Any

from ...spatial._merge import add
from ._graph import PRODUCERS, between, form_of, is_size, name_of, recognise, uses_of
from ._match import Match
from ._spellings import as_activation, function_of, is_identity


def take_activation_after(own: Match) -> None:
    if (node := own.next_use()) is None:
        return
    found = recognise(as_activation, node) if node.args[:1] == (own.end,) else None
    if node.op == "output":
        return own.refuse("its output leaves the graph", node)
    if node.target is add:
        return own.after.append("sum")
    if found is None:
        return own.refuse(f"the kernels have no such {name_of(node)}", node)
    activation: Any = found[0]
    if form_of(node) != form_of(own.node):
        return own.refuse("the activation has another dtype", node)
    if activation.slopes is not None and not activation.slopes < own.place:
        return own.refuse("the slopes are computed after it", node)
    if own.is_clear(own.place, node):
        own.take(node, activation=activation)
        named = own.guest if own.guest and own.after == ["residual"] else own
        named.after.append(str(activation))


def take_activation_before(own: Match) -> None:
    """Only after a convolution or a linear layer, whose output nothing else can see."""
    node: Any = own.call.x
    chain: list[Any] = []
    while len(uses_of(node)) == 1 and recognise(is_identity, node):
        node, chain = node.args[0], [*chain, node]
    found = recognise(as_activation, node)
    if found is None or found[0].slopes is not None or not own.call.activation.is_identity():
        return
    source = node.args[0]
    is_private = (
        function_of(source) in PRODUCERS and len(uses_of(source)) == len(uses_of(node)) == 1
    )
    is_adjacent = all(each in chain or is_size(each) for each in between(node, own.node))
    is_alike = form_of(source) == form_of(node) and own.call.residual is not own.call.x
    if is_private and is_adjacent and is_alike:
        own.call = own.call._replace(x=source, activation=found[0]._replace(comes_first=True))
        own.taken += [node, *chain]
        own.before.append(str(found[0]))
