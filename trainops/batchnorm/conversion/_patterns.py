"""Finds the layers whose output goes only into an activation, after an addition or before a pool.

The trace is only read, never run, so what torch.fx cannot capture does not change the model.
"""

import copy
import inspect
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import fx, nn

from ...runtime._torch_private import children, pytree
from .._layer import SyncBN, SyncBNAct
from ..fusion._deferred import as_activation
from ..fusion._scope import Scope, autograd_context
from ..stages._pool import as_pool

_TRANSPARENT = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.MaxPool2d)
_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")
_CONTEXT, _STORED = "autograd_context", "stored"  # keys of a node's meta

# The fused ops, as in "add+relu", and the modules that the layer's output passes through.
Match = tuple[str, set[str]]


def mark_fusions(model: nn.Module) -> None:
    """Gives each pattern to the innermost module whose forward holds all of it."""
    opaque: dict[nn.Module, str] = {}
    visited: set[nn.Module] = set()

    def visit(module: nn.Module) -> None:
        visited.add(module)
        for child in module.children():
            if child not in visited:
                visit(child)
        if isinstance(module, SyncBNAct):
            module._fuses_act = True
        if isinstance(module, SyncBN | nn.ModuleList | nn.ModuleDict):
            return
        if not any(isinstance(part, SyncBN) for part in module.modules()):
            return
        try:
            matches = _find(module, set(opaque))
        except Exception as error:  # tracing runs the user's code, which may raise anything
            opaque[module] = f"{type(error).__name__}: {error}".splitlines()[0]
            return
        routes = []
        for name, (fusion, passed) in matches.items():
            module.get_submodule(name)._fusion = fusion  # type: ignore[assignment]
            routes.append([tuple(path.split(".")) for path in (name, *sorted(passed - {name}))])
        if routes:
            Scope(module, routes)

    visit(model)
    reasons = {
        type(module).__name__: reason
        for module, reason in opaque.items()
        if any(_is_candidate(child) for child in module.children())
    }
    if reasons:
        listing = "; ".join(f"{name} ({reason})" for name, reason in reasons.items())
        warnings.warn(
            f"batch norms stay unfused in modules that cannot be traced: {listing}. To fuse them "
            "there, use SyncBN's activation and residual arguments.",
            stacklevel=3,
        )


def _is_candidate(module: nn.Module) -> bool:
    if isinstance(module, SyncBNAct) and {type(module.drop), type(module.act)} != {nn.Identity}:
        return False
    return isinstance(module, SyncBN) and module.activation is None and module._fusion is None


def _find(module: nn.Module, opaque: set[nn.Module]) -> dict[str, Match]:
    """The patterns that hold both in training and in evaluation, by the layer's name."""
    first, second = (_find_in_mode(module, opaque, training) for training in (True, False))
    return {
        name: _combine(match, other)
        for name, match in first.items()
        if match and (other := second.get(name, match))
    }


def _combine(first: Match, second: Match) -> Match:
    """For two calls of one layer. It may wait for a pool only if both end in one."""
    fusion = first[0] if first[0] == second[0] else first[0].removesuffix("+max_pool")
    return fusion, first[1] | second[1]


def _find_in_mode(
    module: nn.Module, opaque: set[nn.Module], training: bool
) -> dict[str, Match | None]:
    copies: dict[nn.Module, nn.Module] = {}
    root = _stand_in(module, training, copies)
    tracer = _Tracer({copies[part] for part in opaque if part in copies})
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(root.forward).parameters.items()
        if parameter.default is not inspect.Parameter.empty
    }
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        graph = tracer.trace(root, concrete_args=defaults)
    for value in pytree.tree_leaves([vars(part) for part in copies.values()]):
        if isinstance(value, fx.Proxy):  # `self.features = y` leaves no node in the graph
            value.node.meta[_STORED] = True

    matches: dict[str, Match | None] = {}
    taken: set[fx.Node] = set()
    calls = []
    for node in graph.find_nodes(op="call_module"):
        layer = root.get_submodule(str(node.target))
        if _is_candidate(layer):
            calls.append(node)
        elif isinstance(layer, SyncBN) and layer._fusion:
            taken.update(node.users)
    # Of two layers that are added, the one on the left takes the other as its residual.
    calls.sort(key=lambda node: not any(user.args[:1] == (node,) for user in node.users))
    for node in calls:
        name, found = str(node.target), _match(node, taken)
        if found is None or matches.get(name, True) is None:
            matches[name] = None
            continue
        fusion, chain = found
        taken.update(chain)
        match = fusion, set().union(*(tracer.passes[step] for step in chain))
        matches[name] = _combine(match, matches.get(name) or match)
    return matches


def _match(layer: fx.Node, taken: set[fx.Node]) -> tuple[str, list[fx.Node]] | None:
    """The fused ops, and the nodes whose values are never made."""
    if len(layer.args) != 1 or layer.kwargs or len(layer.users) != 1:
        return None
    chain, (user,) = [layer], layer.users
    if _adds_to(user, layer) and user not in taken and len(user.users) == 1:
        chain, (user,) = [layer, user], user.users
    target = {"relu": torch.relu, "relu_": torch.relu_}.get(user.target, user.target)  # type: ignore[arg-type]
    found = as_activation(target, user.args[1:], dict(user.kwargs))
    if found is None or not _can_wait(chain, user):
        return None
    if len(chain) == 1 and len(user.users) == 1 and not found[0].silu:  # SiLU is not monotonic
        (pool,) = user.users
        is_fusable = as_pool(pool.target, pool.args[1:], dict(pool.kwargs)) is not None
        if is_fusable and _can_wait([layer, user], pool):
            return f"{found[0]}+max_pool", [layer, user]
    return "add+" * (len(chain) - 1) + str(found[0]), chain


def _can_wait(chain: list[fx.Node], end: fx.Node) -> bool:
    """Whether `chain` may run as late as `end`.

    Nothing may change its inputs until then, and attributes and checkpoints need real tensors.
    """
    return end.args[:1] == (chain[-1],) and not any(
        _STORED in step.meta
        or step.meta[_CONTEXT] != end.meta[_CONTEXT]
        or any(
            step < other < end and other not in chain
            for source in step.all_input_nodes
            for other in source.users
        )
        for step in chain
    )


def _adds_to(node: fx.Node, layer: fx.Node) -> bool:
    if node.op == "call_module" or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    return node.target in _ADDS or (node.target in _ADDS_IN_PLACE and node.args[0] is layer)


def _stand_in(module: nn.Module, training: bool, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """A copy without hooks that shares the weights. It takes the side effects of tracing."""
    if module not in copies:
        stand_in = copies[module] = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                value = value.detach().clone()
            elif isinstance(value, list | dict | set):
                value = {} if name in _HOOKS else copy.copy(value)
            elif (
                name == "forward"
                and getattr(bound := inspect.unwrap(value), "__self__", 0) is module
            ):
                value = MethodType(bound.__func__, stand_in)  # a captured module's
            vars(stand_in)[name] = value
        stand_in.training = training
        for name, child in children(module).items():
            if child is not None:
                children(stand_in)[name] = _stand_in(child, training, copies)
    return copies[module]


_HOOKS = {name for name in vars(nn.Module()) if "hooks" in name}


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> fx.Proxy:  # fx would record a plain addition
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: set[nn.Module]) -> None:
        super().__init__()
        self.opaque = opaque
        self.passes: dict[fx.Node, set[str]] = defaultdict(set)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta[_CONTEXT] = autograd_context()
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, SyncBN) or m in self.opaque:
            return True
        is_transparent = all(type(part) in (*_TRANSPARENT, nn.Sequential) for part in m.modules())
        # A layer that is fused already must stay visible, or its addition would be given out twice.
        has_layer = any(isinstance(part, SyncBN) for part in m.modules())
        return not (is_transparent or has_layer)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        path = self.path_of_module(m)
        fx.node.map_aggregate(
            (args, kwargs, output),
            lambda value: isinstance(value, fx.Proxy) and self.passes[value.node].add(path),
        )
        return output
