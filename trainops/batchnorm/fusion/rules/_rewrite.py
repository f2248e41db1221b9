"""Gives each layer of a graph to the rules, and then puts the fused calls in."""

import operator
from typing import Any

from torch import fx

from ...paths._choice import normalise
from ...spatial._operand import Operand
from ...stages._activations import IDENTITY, LINEAR, RELU, Activation
from .. import _run
from .._traced import batch_norm, make_call
from ._activation import take_activation_after, take_activation_before
from ._convolution import take_convolution
from ._forks import find_forks, insert_fork
from ._graph import emit, name_of, stays_unchanged, uses_of, value_of
from ._layout import use_channels_last
from ._match import Match
from ._merges import rewrite_joins, rewrite_sums
from ._neighbours import can_defer, take_moments
from ._pool import take_pool
from ._residual import take_residual
from ._squeeze_excite import rewrite_squeeze_excite
from ._windows import rewrite_windows


def find_matches(graph: fx.Graph) -> list[Match]:
    """One for each layer. It changes nothing."""
    nodes = graph.find_nodes(op="call_function", target=batch_norm)
    matches = [Match(node, make_call(**node.kwargs), node, node) for node in nodes]  # type: ignore[arg-type]
    for own in matches:
        if own.call.mask is not None:
            own.refuse("it has a mask", own.node)
    fusable = [own for own in matches if own.call.fusion and own.call.mask is None]
    open_ended = [own for own in fusable if own.call.activation.is_identity()]
    bare = [own for own in open_ended if own.call.residual is None and own.next_use()]
    later = {own.end: own for own in bare}
    for own in bare:
        if own.call.residual is None:
            del later[own.end]
            take_residual(own, later)
            later = {end: each for end, each in later.items() if each is not own.host}
    for own in open_ended:
        if own.host is None:
            take_activation_after(own)
    ends = {node for own in matches for node in own.taken}
    for own in fusable:
        take_pool(own)
        if own.call.x not in ends:
            take_convolution(own)
            take_activation_before(own)
    return matches


def prepare(graph: fx.Graph) -> None:
    """The rules that decide what a layer finds around it."""
    use_channels_last(graph)
    rewrite_sums(graph)


def fuse_graph(graph: fx.Graph, around: bool = False) -> None:
    """`around` also takes what stands around the layers. Inductor does that itself."""
    if around:
        prepare(graph)
    matches = [own for own in find_matches(graph) if own.call.fusion]
    copies = {own: _needs_copies(own) for own in matches}
    if around:
        rewrite_joins(graph)
        rewrite_windows(graph, {n for own in matches for n in own.taken})
        forks = find_forks(graph)
        take_moments(matches)
        for own in matches:
            own.defers = can_defer(own)
    replaced: dict[fx.Node, fx.Node] = {}
    for own in matches:
        result = _insert(graph, own, replaced, *copies[own])
        result.meta["example_value"] = None if own.host else value_of(own.end)
        # A size that was read of a value on the way is that of the result too.
        for node in own.node, *(node for node in own.taken if node > own.node):
            node.replace_all_uses_with(result, lambda user, own=own: user not in own.taken)  # type: ignore[misc]
            replaced[node] = result
        if own.defers:
            _hand_to_readers(result, own.call.activation)
    for node in sorted((n for own in matches for n in (own.node, *own.taken)), reverse=True):
        graph.erase_node(node)
    if around:
        rewrite_squeeze_excite(graph)
        for x in forks:
            insert_fork(replaced.get(x, x))


def _hand_to_readers(values: fx.Node, activation: Activation) -> None:
    """Between them only tensors travel, so that a replay may cut the graph there."""
    readers, affine = uses_of(values, False), emit(values, operator.getitem, values.args[0], 1)
    for reader in readers:
        reader.replace_input_with(values, emit(reader, Operand, values, affine, activation))


def _needs_copies(own: Match) -> tuple[bool, bool]:
    """Of the residual and of the output: backward reads one that torch's would not have saved."""
    activation, residual = own.call.activation, own.call.residual
    if residual is None or activation.is_identity() or activation.comes_first or not own.taken:
        return False, False
    if activation.curve == LINEAR:
        return False, activation != RELU and not stays_unchanged(own.end)
    return own.guest is None and not stays_unchanged(residual), False


def _insert(
    graph: fx.Graph, own: Match, replaced: Any, copies_residual: bool, copies_output: bool
) -> fx.Node:
    def put(function: Any, *args: Any, method: bool = False) -> fx.Node:
        node = (graph.call_method if method else graph.call_function)(
            function, tuple(map(operand, args))
        )
        node.meta["stack_trace"] = own.node.meta.get("stack_trace")
        return node

    def operand(value: Any) -> Any:
        if hasattr(value, "_fields"):  # generated code cannot spell one named tuple in another
            return put(type(value), *value)
        return replaced.get(value, value) if isinstance(value, fx.Node) else value

    call, begun = own.final_call(), ()
    if own.place is not own.node:
        first = call.activation if call.activation.comes_first else IDENTITY
        with graph.inserting_before(own.node):
            begun = (put(_run.begin, call._replace(residual=None, activation=first)),)  # type: ignore[assignment]
    with graph.inserting_before(own.place):
        if copies_residual:
            call = call._replace(residual=put("clone", call.residual, method=True))  # type: ignore[arg-type]
        if own.defers:
            readers = {name_of(reader).lower() for reader in uses_of(own.end, False)}
            return put(operator.getitem, put(_run.defer, call, "+".join(sorted(readers))), 0)
        is_simple = not (own.before or call.pool) and call.inputs()[5:] == (None, None)
        function = _run.begin if own.host else _run.finish if begun else _run.fused
        result = put(normalise if is_simple and not own.host else function, call, *begun)
        return put("clone", result, method=True) if copies_output else result
