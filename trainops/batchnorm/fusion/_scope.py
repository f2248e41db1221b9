"""When a layer that is marked for fusion may defer its work."""

from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ...runtime._torch_private import pytree
from ..paths._compiled import is_compiling_to_run
from ._deferred import Deferred, materialise

# Attributes of a module: its `Scope`, and during its forward the layers that may defer.
SCOPE, _ARMED = "_trainops_fusion", "_trainops_armed"


def autograd_context() -> object:
    """Changes on entering no_grad or a checkpointed region. Deferred work must not cross those."""
    return torch.is_grad_enabled(), private.saved_tensor_hooks()


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook that is not ours would see the module's input or output."""
    count = private.count_hooks(module)
    return count > 0 and count > (2 if SCOPE in module.__dict__ else 0)


def may_defer(layer: Any, x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return layer.training and is_compiling_to_run() and not has_hooks(layer)
    return layer._armed == autograd_context() and (layer.training or x.is_cuda)


class Scope:
    """Hooks that let layers defer while, and only while, the module that fuses them is running.

    `routes` has, for each layer, its path and those of the modules that its output passes through.
    Compiled graphs cannot carry this state, so there a marked layer always defers.
    """

    def __init__(self, module: nn.Module, routes: list[list[tuple[str, ...]]]) -> None:
        self.routes = routes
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
        context, armed = autograd_context(), []
        for route in self.routes:
            for path in route[::-1]:
                stop: Any = module
                for name in path:
                    stop = private.children(stop).get(name) if stop is not None else None
                if stop is None or has_hooks(stop):
                    break
            else:
                stop.__dict__["_armed"] = context
                armed.append(stop)
        module.__dict__[_ARMED] = armed

    def leave(self, module: nn.Module, args: object, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        armed = module.__dict__.pop(_ARMED, ())
        for layer in armed:
            layer.__dict__.pop("_armed", None)
        if type(output) is Tensor:
            return None
        leaves = pytree.tree_leaves(output)
        if any(isinstance(leaf, Deferred) and leaf._call.layer in armed for leaf in leaves):
            return pytree.tree_map_only(Deferred, materialise, output)
        return None
