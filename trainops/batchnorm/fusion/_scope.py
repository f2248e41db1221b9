"""When a layer that is marked for fusion may defer its work."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ...runtime._torch_private import pytree
from ..paths._compiled import is_compiling_to_run
from ._deferred import Deferred, materialise

SCOPE = "_trainops_fusion"  # the attribute of a module that holds its `Scope`


class _Running(threading.local):
    """By id: the layers that may defer, with the context, and those that each module armed."""

    def __init__(self) -> None:
        self.contexts: dict[int, object] = {}
        self.armed: dict[int, list[nn.Module]] = {}


_running = _Running()


def autograd_context() -> object:
    """Changes on entering no_grad or a checkpointed region. Deferred work must not cross those."""
    return torch.is_grad_enabled(), private.saved_tensor_hooks()


def has_hooks(module: nn.Module) -> bool:
    """Whether others' hooks, or a replaced forward, would see the module's input or output."""
    return private.count_hooks(module, Scope) > 0 or "forward" in module.__dict__


def may_defer(layer: Any, x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return layer.training and is_compiling_to_run() and not has_hooks(layer)
    return _running.contexts.get(id(layer)) == autograd_context() and (layer.training or x.is_cuda)


class Scope:
    """Hooks that let layers defer while, and only while, the module that fuses them is running.

    `routes` has, for each layer, its path and those of the modules that its output passes through.
    Compiled graphs cannot carry this state, so there a marked layer always defers.
    """

    def __init__(self, module: nn.Module, routes: list[list[tuple[str, ...]]]) -> None:
        self.routes = routes
        private.leave_hooks_uncounted(module, Scope)
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, prepend=True, always_call=True)
        module.__dict__[SCOPE] = self

    def remove(self, module: nn.Module) -> None:
        del module.__dict__[SCOPE]
        private.remove_forward_hooks_of(self, module)

    def enter(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if private.has_global_hooks():
            return
        private.leave_hooks_uncounted(module, Scope)  # a pickle does not keep that
        context, armed = autograd_context(), []
        for route in self.routes:
            for path in route[::-1]:
                stop: Any = module
                for name in path:
                    stop = private.children(stop).get(name) if stop is not None else None
                if stop is None or has_hooks(stop):
                    break
            else:
                _running.contexts[id(stop)] = context
                armed.append(stop)
        _running.armed[id(module)] = armed

    def leave(self, module: nn.Module, args: object, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        armed = _running.armed.pop(id(module), ())
        for layer in armed:
            _running.contexts.pop(id(layer), None)
        if type(output) is Tensor:
            return None
        leaves = pytree.tree_leaves(output)
        if any(isinstance(leaf, Deferred) and leaf._call.layer in armed for leaf in leaves):
            return pytree.tree_map_only(Deferred, materialise, output)
        return None
