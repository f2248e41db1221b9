"""When a layer that is marked for fusion may defer its work."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.utils._pytree import tree_leaves, tree_map_only

from ._deferred import Deferred, materialise

# Attributes of a module: its `Scope`, and during its forward the layers that may defer.
SCOPE, _ARMED = "_trainops_fusion", "_trainops_armed"


def autograd_context() -> object:
    """Changes on entering no_grad or a checkpointed region. Deferred work must not cross those."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook that is not ours would see the module's input or output."""
    if module._forward_hooks or module._forward_pre_hooks:
        ours = 2 if SCOPE in module.__dict__ else 0
        if len(module._forward_hooks) + len(module._forward_pre_hooks) > ours:
            return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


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
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", 0) is self]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)

    def enter(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
            return
        context, armed = autograd_context(), []
        for route in self.routes:
            for path in route[::-1]:
                stop: Any = module
                for name in path:
                    stop = stop._modules.get(name) if stop is not None else None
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
        leaves = tree_leaves(output)
        if any(isinstance(leaf, Deferred) and leaf._call.layer in armed for leaf in leaves):
            return tree_map_only(Deferred, materialise, output)
        return None
