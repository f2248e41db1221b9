"""Fusion at run time, with the user's forward left as it is.

A layer that is marked for fusion returns a `Deferred` in place of its output. That takes up the
addition, activation or max pool that follow, and then runs the layer once with them. Any other use
of it just runs the layer, so a forward that takes another path than the traced one stays right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime._torch_private import pytree
from ..paths import _choice
from ..paths._call import NO_UPDATE, Call
from ..stages._activations import IDENTITY, RELU, SILU, Activation, activate
from ..stages._pool import Pool, as_pool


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


class Shared:
    """What the placeholders of one call have in common."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.grad_enabled = torch.is_grad_enabled()


class Deferred:
    """Stands for `layer(x) + residual`, or, while it waits for a pool, `activation(layer(x))`."""

    def __init__(self, shared: Shared, residual: Tensor | None = None) -> None:
        self._shared, self._call, self._residual = shared, shared.call, residual
        self._activation: Activation | None = None
        self._value: Tensor | None = None

    def _is_pending(self) -> bool:
        return self._value is None and self._shared.grad_enabled == torch.is_grad_enabled()

    def _run(self, activation: Activation, pool: Pool | None = None) -> Tensor:
        call = self._call
        call.residual, call.activation, call.pool = self._residual, activation, pool
        y = _choice.run(call)
        if call.batch_statistics:
            call.running = NO_UPDATE
        return y

    def _expects_pool(self) -> bool:
        fusion = self._call.layer._fusion
        return not torch.compiler.is_compiling() and str(fusion).endswith("+max_pool")

    def _tensor(self) -> Tensor:
        if self._value is None:
            with torch.set_grad_enabled(self._shared.grad_enabled):
                self._value = self._run(IDENTITY if self._activation is None else self._activation)
        return self._value

    def _activate(self, activation: Activation, in_place: bool) -> Any:
        if self._activation is not None or not self._is_pending():
            y = activate(self._tensor(), *activation)
        elif self._expects_pool() and self._residual is None and not activation.silu:
            waiting = self if in_place else Deferred(self._shared)
            waiting._activation = activation
            return waiting
        else:
            y = self._run(activation)
        if in_place:
            self._value = y
        return y

    def _takes(self, other: object) -> bool:
        x = self._call.x
        return (
            self._residual is None
            and self._activation is None
            and self._is_pending()
            and isinstance(other, Tensor)
            and other.shape == x.shape
            and other.dtype == x.dtype
        )

    def __add__(self, other: Any) -> Any:
        other = materialise(other)
        return Deferred(self._shared, other) if self._takes(other) else self._tensor() + other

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

    def relu(self) -> Any:
        return self._activate(RELU, False)

    def relu_(self) -> Any:
        return self._activate(RELU, True)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        found = as_activation(function, args[1:], kwargs)
        if found is not None and args:
            return args[0]._activate(*found)
        pool = as_pool(function, args[1:], kwargs)
        if pool is not None and args[0]._activation is not None and args[0]._is_pending():
            return args[0]._run(args[0]._activation, pool)
        if (function is torch.add or function is Tensor.add) and len(args) == 2 and not kwargs:
            first, second = args if isinstance(args[0], Deferred) else args[::-1]
            return first.__add__(second)  # torch.compile would bring a "+" back here
        args, kwargs = pytree.tree_map_only(Deferred, materialise, (args, kwargs))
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
