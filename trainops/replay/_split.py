"""Cuts a graph into pieces, of which each is one autograd node if it is replayed.

It is cut around what cannot be replayed, and after an output that also feeds the inside: a hook or
`autograd.grad` must find that output's whole gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..batchnorm.fusion._backend import runner
from ..batchnorm.fusion.rules._graph import PRODUCERS, is_size, line_of, uses_of, value_of
from ..runtime import _dynamo_private as dynamo
from ..runtime._convolutions import CONVOLUTIONS, convolve
from ._obstacles import device_of, obstacle
from ._weights import weights_among

FEWEST_OPS = 4  # a replay costs the host about as much as three
_BUCKET_BYTES = 25 << 20  # DDP's default


class Subgraph(NamedTuple):
    function: Callable[..., Sequence[Any]]
    ops: int
    obstacle: str
    fixed: frozenset[int]  # the inputs whose layout is the same in every call
    line: str = ""  # where it begins
    visible: frozenset[int] = frozenset()  # the outputs that the user's code gets
    has_quiet_hooks: bool = False  # those on its parameters are ours, and make no exchange
    weights: frozenset[int] = frozenset()  # the inputs that one convolution alone uses


def split(
    module: fx.GraphModule,
    make: Callable[[Subgraph], Callable[..., Sequence[Any]]],
    fewest_ops: int,
    at_buckets: bool,
) -> Callable[..., Any]:
    """A function like the graph, which calls what `make` gives for each piece.

    `at_buckets` also cuts it so that DDP can send gradients while backward goes on.
    """
    graph = module.graph
    (output,), constants = graph.find_nodes(op="output"), graph.find_nodes(op="get_attr")
    places = {node: i for i, node in enumerate([*graph.find_nodes(op="placeholder"), *constants])}
    held, calls = [getattr(module, str(node.target)) for node in constants], []
    for nodes, cause in _pieces(graph, fewest_ops, at_buckets):
        inside = set(nodes)
        inputs = [*{x: 0 for node in nodes for x in node.all_input_nodes if x not in inside}]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        visible = frozenset(i for i, node in enumerate(outputs) if output in node.users)
        line = next(filter(None, map(line_of, nodes)), "")
        function, fixed = _extract(nodes, inputs, outputs), fixed_among(inputs)
        subgraph = Subgraph(function, count_ops(nodes), cause, fixed, line, visible)
        run = make(subgraph._replace(weights=weights_among(inputs)))
        dead = [places[x] for x in inputs if max(x.users) <= nodes[-1]]
        calls.append((run, [places[x] for x in inputs], dead))
        places |= {node: len(places) + i for i, node in enumerate(outputs)}
    results: Any = output.args[0]

    def forward(*args: Any) -> Any:
        values = [*args, *held]
        for run, inputs, dead in calls:
            values += run(*[values[place] for place in inputs])
            for place in dead:
                values[place] = None
        return fx.map_arg(results, lambda node: values[places[node]])

    return runner(module, forward)


def count_ops(nodes: Iterable[fx.Node]) -> int:
    return sum(node.op.startswith("call") and isinstance(value_of(node), Tensor) for node in nodes)


def fixed_among(nodes: Iterable[fx.Node]) -> frozenset[int]:
    return frozenset(
        place
        for place, value in enumerate(map(value_of, nodes))
        if isinstance(value, Tensor) and value.layout == torch.strided
        if all(type(size) is int for size in (*value.shape, *value.stride()))
    )


def _pieces(graph: fx.Graph, fewest_ops: int, at_buckets: bool) -> list[tuple[list[fx.Node], str]]:
    """Each with the reason why it runs eagerly, if it does."""
    nodes, device = [node for node in graph.nodes if node.op.startswith("call")], device_of(graph)
    causes = {node: obstacle(node, device) for node in nodes}
    ends = {node for node in nodes if _feeds_inside(node)}
    ends |= _bucket_borders(nodes) if at_buckets else set()
    apart = set(filter(causes.get, nodes))
    # No piece takes a tuple, so it is unpacked where it is made.
    apart |= {user for node in apart if type(value_of(node)) is tuple for user in node.users}
    if ends or apart:
        fewest_ops = FEWEST_OPS
        # A replay would leave the mode as it was for the next piece.
        apart |= set(filter(dynamo.switches_mode, nodes))
    runs: list[list[fx.Node]] = []
    for before, node in zip([None, *nodes], nodes, strict=False):
        if before is None or before in ends or before in apart or node in apart:
            runs.append([])
        runs[-1].append(node)

    def replayed_run(run: list[fx.Node]) -> fx.Node | None:
        return None if run[0] in apart or count_ops(run) < fewest_ops else run[0]

    pieces = []
    for is_replayed, alike in groupby(runs, replayed_run):
        joined = [node for run in alike for node in run]
        cause = next(filter(None, map(causes.get, joined)), "it is too short to gain")
        pieces.append((joined, "" if is_replayed else cause))
    return pieces


def _feeds_inside(node: fx.Node) -> bool:
    users = {user.op == "output" for user in uses_of(node, with_sizes=False)}
    return len(users) == 2 and getattr(value_of(node), "requires_grad", False)


def _bucket_borders(nodes: list[fx.Node]) -> set[fx.Node]:
    """Where a single tensor crosses, and a convolution or linear layer reads it next."""
    borders, size, alive = set(), 0, set[fx.Node]()
    for node in nodes:
        weights = [value_of(x) for x in node.all_input_nodes if x.op == "placeholder"]
        size += sum(w.numel() * w.itemsize for w in weights if isinstance(w, nn.Parameter))
        alive = {x for x in (*alive, node) if any(user > node for user in uses_of(x, False))}
        crossing = [x for x in alive if not is_size(x)]
        is_read = any(user.target in PRODUCERS for user in node.users)
        if size >= _BUCKET_BYTES and crossing == [node] and is_read:
            borders.add(node)
            size = 0
    return borders


def _extract(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Any:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = own = graph.node_copy(node, copies.__getitem__)
        if own.target in CONVOLUTIONS and not own.kwargs:
            own.target = convolve
    graph.output(tuple(copies[node] for node in outputs))
    module = fx.GraphModule(nn.Module(), graph)
    return runner(module, module.forward)
