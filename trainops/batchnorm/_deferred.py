"""Fusion at run time, with the user's forward left as it is.

A layer that is marked for fusion returns a `Deferred` in place of its output. That takes up the
addition and the activation that follow, and then runs the layer once with both. Any other use of
it just runs the layer, so a forward that takes another path than the traced one stays right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.utils._pytree import tree_leaves, tree_map_only

from ._settings import IDENTITY, RELU, SILU, Activation

# The attribute in which a module keeps its `Scope`.
SCOPE = "_trainops_fusion"


def as_activation(
    function: object, options: Sequence[Any], named: dict[str, Any]
) -> tuple[Activation, bool] | None:
    """(activation, in place) if we can fuse `function(input, *options, **named)`."""
    if function is F.relu or function is F.silu:
        in_place = options[0] if options else named.get("inplace", False)
        return (RELU if function is F.relu else SILU), in_place
    if function is torch.relu or function is torch.relu_:
        return RELU, function is torch.relu_
    if function is F.leaky_relu:
        slope = options[0] if options else named.get("negative_slope", 0.01)
        in_place = options[1] if len(options) > 1 else named.get("inplace", False)
        if isinstance(slope, int | float) and slope >= 0:
            return Activation(False, float(slope)), in_place
    return None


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


class Call:
    """A call of a layer that has yet to run."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        self.layer, self.x = layer, x
        self.grad_enabled = torch.is_grad_enabled()
        self.has_run = False

    def run(self, residual: Tensor | None, activation: Activation) -> Tensor:
        first, self.has_run = not self.has_run, True
        if self.grad_enabled == torch.is_grad_enabled():
            return self.layer._normalise(self.x, residual, activation, first)
        with torch.set_grad_enabled(self.grad_enabled):
            return self.layer._normalise(self.x, residual, activation, first)


class Deferred:
    """Stands for `layer(x) + residual`."""

    def __init__(self, call: Call, residual: Tensor | None = None) -> None:
        self._call, self._residual = call, residual
        self._value: Tensor | None = None

    def _tensor(self) -> Tensor:
        if self._value is None:
            self._value = self._call.run(self._residual, IDENTITY)
        return self._value

    def _is_open(self) -> bool:
        return self._value is None and self._call.grad_enabled == torch.is_grad_enabled()

    def _activate(self, activation: Activation, in_place: bool) -> Tensor:
        y = self._call.run(self._residual, activation)
        if in_place:
            self._value = y
        return y

    def _takes(self, other: object) -> bool:
        x = self._call.x
        return (
            self._residual is None
            and self._is_open()
            and isinstance(other, Tensor)
            and other.shape == x.shape
            and other.dtype == x.dtype
        )

    def __add__(self, other: Any) -> Any:
        other = materialise(other)
        return Deferred(self._call, other) if self._takes(other) else self._tensor() + other

    __radd__ = __add__

    def __iadd__(self, other: Any) -> Any:
        other = materialise(other)
        if not self._takes(other):
            return self._tensor().add_(other)
        self._residual = other
        return self

    def add(self, other: Any, **options: Any) -> Any:
        return self._tensor().add(other, **options) if options else self.__add__(other)

    def add_(self, other: Any, **options: Any) -> Any:
        return self._tensor().add_(other, **options) if options else self.__iadd__(other)

    def relu(self) -> Tensor:
        return self._activate(RELU, False) if self._is_open() else self._tensor().relu()

    def relu_(self) -> Tensor:
        return self._activate(RELU, True) if self._is_open() else self._tensor().relu_()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred) and args[0]._is_open():
            found = as_activation(function, args[1:], kwargs)
            if found is not None:
                return args[0]._activate(*found)
        if (function is torch.add or function is Tensor.add) and len(args) == 2 and not kwargs:
            first, second = args if isinstance(args[0], Deferred) else args[::-1]
            return first.__add__(second)  # torch.compile would bring a "+" back here
        args, kwargs = tree_map_only(Deferred, materialise, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._tensor(), name)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._tensor(), name)(*args)


# Python looks operators up on the class, past __getattr__.
for _name in ("sub", "mul", "truediv", "pow", "matmul"):
    for _form in (f"__{_name}__", f"__r{_name}__"):
        setattr(Deferred, _form, _delegate(_form))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len"):
    setattr(Deferred, f"__{_name}__", _delegate(f"__{_name}__"))


def materialise(value: Any) -> Any:
    return value._tensor() if isinstance(value, Deferred) else value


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
        context = autograd_context()
        for route in self.routes:
            for path in reversed(route):
                stop = _follow(module, path)
                if stop is None or has_hooks(stop):
                    break
            else:
                stop.__dict__["_armed"] = context

    def leave(self, module: nn.Module, args: object, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        layers = [_follow(module, route[0]) for route in self.routes]
        for layer in layers:
            if layer is not None:
                layer.__dict__.pop("_armed", None)
        if type(output) is Tensor:
            return None
        escaped = [
            leaf
            for leaf in tree_leaves(output)
            if isinstance(leaf, Deferred) and leaf._call.layer in layers
        ]
        return tree_map_only(Deferred, materialise, output) if escaped else None


def _follow(module: nn.Module | None, path: tuple[str, ...]) -> nn.Module | None:
    for name in path:
        if module is None:
            break
        module = module._modules.get(name)
    return module
