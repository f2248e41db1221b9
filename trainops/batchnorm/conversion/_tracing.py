"""Reads a module's forward with torch.fx. The trace is never run, so its gaps do no harm."""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import fx, nn

from ...runtime._torch_private import autograd_context, children, pytree
from .._layer import SyncBN

CONTEXT, STORED, PASSES = "autograd_context", "stored", "passes"  # keys of a node's meta


def trace(module: nn.Module, opaque: set[nn.Module], training: bool) -> fx.Graph:
    """Each node knows its autograd context, if it is stored, and the modules that it passes."""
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
            value.node.meta[STORED] = True
    return graph


def is_simple(module: nn.Module) -> bool:
    """Whether it may be no more than an activation, a dropout or a pool, whoever wrote it."""
    parts = [part for part in module.modules() if not isinstance(part, nn.PReLU)]
    return not any([*part.parameters(False), *part.buffers(False)] for part in parts)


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

    def __int__(self) -> int:
        """Any size will do to compute a padding from: fusion holds on other branches too."""
        return 64


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: set[nn.Module]) -> None:
        super().__init__()
        self.opaque = opaque

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta[CONTEXT], node.meta[PASSES] = autograd_context(), set()
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, SyncBN) or m in self.opaque:
            return True
        # A layer that is fused already must stay visible, or its addition would be given out twice.
        has_layer = any(isinstance(part, SyncBN) for part in m.modules())
        return not (has_layer or is_simple(m))

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        path = self.path_of_module(m)
        fx.node.map_aggregate(
            (args, kwargs, output),
            lambda value: isinstance(value, fx.Proxy) and value.node.meta[PASSES].add(path),
        )
        return output
