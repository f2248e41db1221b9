"""Finds what each layer can take up before and after it, and marks that for the run time."""

import warnings
from collections import defaultdict
from typing import NamedTuple, TypeGuard

from torch import fx, nn

from ...runtime._torch_private import children
from .._converted import SyncBNAct, SyncBNSubclass
from .._layer import SyncBN
from ..fusion import _folding
from ..fusion._scope import Route, Scope
from ..fusion._spellings import (
    ADDS,
    ADDS_IN_PLACE,
    RESIDUAL,
    as_activation,
    as_pool,
    function_of,
    is_identity,
    module_as_activation,
)
from ..fusion._squeeze_excite import is_squeeze_excite
from ..stages._activations import Activation, can_be_pooled
from ._tracing import CONTEXT, PASSES, STORED, is_simple, trace

_PRODUCERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear)
_TRACEABLE = (nn.Identity, nn.Dropout, nn.MaxPool2d)
_BARE = ("add", RESIDUAL)  # an outer module may see the activation that follows


class Match(NamedTuple):
    fusion: str  # as in "add+relu"
    start: str  # the module that puts its work off
    passed: frozenset[str]  # those that its output passes through


# By the layer's name and whether the match comes before it.
Matches = dict[tuple[str, bool], Match]


def mark_fusions(model: nn.Module, level: int) -> None:
    """Gives each pattern to the innermost module whose forward holds all of it."""
    opaque: dict[nn.Module, str] = {}
    claims: dict[tuple[nn.Module, bool], tuple[nn.Module, Match]] = {}
    for module in _inside_out(model, set()):
        if isinstance(module, SyncBNSubclass):
            continue
        if isinstance(module, SyncBN):
            module._level, module._was_folded = level, False
            if isinstance(module, SyncBNAct):
                module._fuses_act = True
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or not (
            _has_layer(module) or _may_be_opaque(module)
        ):
            continue
        try:
            matches = _find(module, set(opaque), level)
        except Exception as error:  # tracing runs the user's code, which may raise anything
            opaque[module] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        for (name, is_before), match in matches.items():
            layer = module.get_submodule(name)
            if (layer, is_before) not in claims or match.fusion not in _BARE:
                claims[layer, is_before] = module, match
                setattr(layer, "_source" if is_before else "_fusion", match.fusion)
    _add_scopes(claims, level)
    for module in _squeeze_excites(model):
        Scope(module, [], level)  # for its plan
    _warn_of(opaque)


def _squeeze_excites(model: nn.Module) -> list[nn.Module]:
    """Those that hold no layer themselves, in modules that do."""
    holds = {module: _has_layer(module) for module in model.modules()}
    parts = dict.fromkeys(part for module in holds if holds[module] for part in module.children())
    return [
        part
        for part in parts
        if not holds[part] and children(part) and is_squeeze_excite(part, Scope)
    ]


def _has_layer(module: nn.Module) -> bool:
    return any(isinstance(part, SyncBN) for part in module.modules())


def _may_be_opaque(module: nn.Module) -> bool:
    """Whether a trace goes into it and might fail there. Each trace takes milliseconds."""
    is_known = type(module) in _TRACEABLE or module_as_activation(module) is not None
    return is_simple(module) and (not is_known or "forward" in vars(module))


def _inside_out(module: nn.Module, seen: set[nn.Module]) -> list[nn.Module]:
    seen.add(module)
    inner = (_inside_out(child, seen) for child in module.children() if child not in seen)
    return [*(part for parts in inner for part in parts), module]


def _add_scopes(claims: dict[tuple[nn.Module, bool], tuple[nn.Module, Match]], level: int) -> None:
    owned: dict[nn.Module, list[tuple[Match, bool]]] = defaultdict(list)
    for (_, is_before), (module, match) in claims.items():
        owned[module].append((match, is_before))
    for module, matches in owned.items():
        scope = Scope(module, [_route(match) for match, _ in matches], level)
        for match in (match for match, is_before in matches if is_before):
            scope.tap(module.get_submodule(match.start), at_input=match.fusion == "conv")


def _route(match: Match) -> Route:
    return [tuple(path.split(".")) for path in (match.start, *sorted(match.passed - {match.start}))]


def _warn_of(opaque: dict[nn.Module, str]) -> None:
    reasons = {
        type(module).__name__: reason
        for module, reason in opaque.items()
        if any(_has_open_end(child) and not child._fusion for child in module.children())
    }
    if reasons:
        listing = "; ".join(f"{name} ({reason})" for name, reason in reasons.items())
        warnings.warn(
            f"batch norms stay unfused in modules that cannot be traced: {listing}. To fuse them "
            "there, use SyncBN's activation and residual arguments.",
            stacklevel=4,
        )


def _has_open_end(module: nn.Module) -> bool:
    """Whether it is a layer whose output is the bare batch norm, and not yet spoken for."""
    if isinstance(module, SyncBNAct) and {type(module.drop), type(module.act)} != {nn.Identity}:
        return False
    return _can_fuse(module) and not module.activation and module._fusion in (None, *_BARE)


def _can_fuse(module: nn.Module) -> TypeGuard[SyncBN]:
    """A subclass's forward may do anything before and after the batch norm."""
    return isinstance(module, SyncBN) and not isinstance(module, SyncBNSubclass)


def _find(module: nn.Module, opaque: set[nn.Module], level: int) -> Matches:
    """The patterns that hold both in training and in evaluation."""
    first, second = (_matches(module, trace(module, opaque, mode), level) for mode in (True, False))
    return {
        key: combined
        for key, match in first.items()
        if match and (combined := _combine(match, second.get(key, match)))
    }


def _combine(first: Match | None, second: Match | None) -> Match | None:
    """For two calls of one layer. It may wait for a pool only if both end in one."""
    if first is None or second is None or first.start != second.start:
        return None
    fusion = (
        first.fusion if first.fusion == second.fusion else first.fusion.removesuffix("+max_pool")
    )
    return Match(fusion, first.start, first.passed | second.passed)


def _matches(
    module: nn.Module, graph: fx.Graph, level: int
) -> dict[tuple[str, bool], Match | None]:
    layers = {
        node: layer
        for node in graph.find_nodes(op="call_module")
        if _can_fuse(layer := module.get_submodule(str(node.target)))
    }
    taken = {
        user
        for node, layer in layers.items()
        if not _has_open_end(layer) and layer._fusion
        for user in node.users
    }
    found: dict[tuple[str, bool], Match | None] = {}
    # Of two layers that are added, the one on the left takes the other as its residual.
    for node in sorted(layers, key=lambda node: not any(u.args[:1] == (node,) for u in node.users)):
        layer, is_plain, new = layers[node], len(node.args) == 1 and not node.kwargs, {}
        if _has_open_end(layer):
            new[False] = _after(node, taken) if is_plain else None
        if layer._source is None:
            new[True] = (
                _before(node, module, level, layer._fused_after() in (None, *_BARE))
                if is_plain
                else None
            )
        for is_before, match in new.items():
            key = str(node.target), is_before
            found[key] = _combine(found.get(key, match), match)
    return found


def _after(layer: fx.Node, taken: set[fx.Node]) -> Match | None:
    chain, user = _onward([layer])  # the nodes whose values are never made, and what ends them
    if user is None:
        return None
    if not _is_add(user):
        return _through_activation("", chain, user)
    if not _can_wait(chain, user):
        return None
    if user in taken:
        return _match(RESIDUAL, chain)
    if function_of(user) in ADDS_IN_PLACE and user.args[0] is not chain[-1]:
        return None  # others may hold the tensor that it changes
    taken.add(user)
    return _through_activation("add+", *_onward([*chain, user])) or _match("add", chain)


def _through_activation(prefix: str, chain: list[fx.Node], user: fx.Node | None) -> Match | None:
    activation = _activation(user, chain[-1])
    if user is None or activation is None or not _can_wait(chain, user):
        return None
    longer, pool = _onward([*chain, user])
    if not prefix and pool is not None and can_be_pooled(activation):
        is_pool = as_pool(function_of(pool), pool.args[1:], pool.kwargs) is not None
        if is_pool and _can_wait(longer, pool):
            return _match(f"{activation}+max_pool", longer)
    return _match(f"{prefix}{activation}", chain)


def _before(layer: fx.Node, root: nn.Module, level: int, may_activate: bool) -> Match | None:
    chain = [layer.args[0]]
    while (
        isinstance(chain[0], fx.Node)
        and chain[0].op != "call_module"
        and len(chain) < 3
        and chain[0].args
    ):
        chain.insert(0, chain[0].args[0])
    nodes = [node for node in chain if isinstance(node, fx.Node) and len(node.users) == 1]
    if len(nodes) != len(chain) or nodes[0].op != "call_module" or not _can_wait(nodes, layer):
        return None
    producer = root.get_submodule(str(nodes[0].target))
    if len(nodes) == 1:
        return _match("conv", nodes) if _may_fold(producer, level) else None
    activation = _activation(nodes[1], nodes[0])
    is_rest_idle = all(is_identity(function_of(n), n.args[1:], n.kwargs) for n in nodes[2:])
    if may_activate and type(producer) in _PRODUCERS and is_rest_idle and activation:
        return _match(str(activation), nodes) if activation.slopes is None else None
    return None


def _may_fold(module: nn.Module, level: int) -> bool:
    if not isinstance(module, nn.Conv2d) or level < _folding.FOLDED_WHERE_FASTER:
        return False
    is_pointwise = module.kernel_size == (1, 1) and module.groups == 1
    could_win = _folding.could_win(module.in_channels, module.out_channels)
    return is_pointwise and (could_win or level == _folding.ALWAYS_FOLDED)


def _match(fusion: str, chain: list[fx.Node]) -> Match:
    passed = frozenset().union(*(node.meta[PASSES] for node in chain))
    return Match(fusion, str(chain[0].target), passed)


def _onward(chain: list[fx.Node]) -> tuple[list[fx.Node], fx.Node | None]:
    """The chain with the identities that follow it, and the only use of its end."""
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if not is_identity(function_of(user), user.args[1:], user.kwargs):
            return chain, user
        chain = [*chain, user]
    return chain, None


def _activation(node: fx.Node | None, source: fx.Node) -> Activation | None:
    if node is None or node.args[:1] != (source,):
        return None
    found = as_activation(function_of(node), node.args[1:], node.kwargs)
    return found and found[0]


def _can_wait(chain: list[fx.Node], end: fx.Node) -> bool:
    """Whether `chain` may run as late as `end`.

    Nothing may change its inputs until then, and attributes and checkpoints need real tensors.
    """
    return not any(
        STORED in step.meta
        or step.meta[CONTEXT] != end.meta[CONTEXT]
        or any(_may_change(source, step, end, chain) for source in step.all_input_nodes)
        for step in chain
    )


def _may_change(source: fx.Node, start: fx.Node, end: fx.Node, chain: list[fx.Node]) -> bool:
    """Whether a node between the two uses `source`, or changes what may be a view of it."""
    node = start.next
    while node is not end:
        if node not in chain and (source in node.all_input_nodes or _is_in_place(node)):
            return True
        node = node.next
    return False


def _is_in_place(node: fx.Node) -> bool:
    """But for work on a module's fresh result."""
    name = str(getattr(node.target, "__name__", node.target))
    writes = (
        name.endswith("_")
        or name in ("iadd", "setitem")
        or node.kwargs.get("inplace")
        or "out" in node.kwargs
    )
    first = node.all_input_nodes[0] if node.all_input_nodes else node
    is_fresh = first.op == "call_module" and len(first.users) == 1
    return node.op != "call_module" and bool(writes) and not is_fresh


def _is_add(node: fx.Node) -> bool:
    is_plain = not node.kwargs and len(node.all_input_nodes) == 2
    return is_plain and function_of(node) in ADDS | ADDS_IN_PLACE
