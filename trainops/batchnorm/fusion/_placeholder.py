"""A tensor whose value has yet to be made, so that the user's forward can stay as it is.

Its `Work` takes up the ops that can be fused. Any other use makes the value, and goes on with that.
"""

import weakref
from abc import abstractmethod
from collections import OrderedDict
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._torch_private import autograd_context, pytree
from ._spellings import is_identity

_FIX = "Convert the model again after changing it, or with fuse=False."
_requires_grad = attrgetter("requires_grad")
_KNOWN_BEFOREHAND = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class Permit(NamedTuple):
    """Lets a module put its work off, during one call of the module that holds the pattern."""

    path: tuple[str, ...]
    owner: str
    context: tuple[bool, object]  # fused work must not cross into no_grad or a checkpoint
    made: list["weakref.ref[Placeholder]"]

    def __str__(self) -> str:
        return f"{'.'.join(self.path)!r} of {self.owner}"


class Work:  # no ABC, which would make isinstance slow
    """What a placeholder stands for. It never changes, so several may build on it."""

    def __init__(
        self, permit: Permit, inputs: list[Tensor], shape: Any, dtype: torch.dtype
    ) -> None:
        self.permit, self.inputs, self.shape, self.dtype = permit, inputs, shape, dtype
        self._marks = private.marks(inputs)

    def check(self) -> None:
        """Call it before reading the inputs."""
        if private.marks(self.inputs) != self._marks:
            raise RuntimeError(
                f"the fused layer {self.permit} had put off reading its inputs, and one was "
                f"changed in place, or the CUDA stream was switched. {_FIX}"
            )

    def is_in_context(self) -> bool:
        return autograd_context() == self.permit.context

    @abstractmethod
    def compute(self) -> Tensor: ...

    def take(self, own: "Placeholder", function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of `function(*args, **kwargs)`, if this can take it up."""
        return None


class Placeholder(Tensor):
    _work: Work | None  # None once the value is made
    _value: Tensor

    @staticmethod
    def of(work: Work) -> "Placeholder":
        permit, inputs = work.permit, work.inputs
        trap = _TRAP if permit.context[0] and any(map(_requires_grad, inputs)) else None
        device = inputs[0].device
        placeholder = private.wrapper_tensor(Placeholder, work.shape, work.dtype, device, trap)
        placeholder._work = work
        permit.made.append(weakref.ref(placeholder))
        return placeholder

    def _settle(self, value: Tensor) -> Tensor:
        self._work, self._value = None, value
        return value

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for own in args[:2]:
            if type(own) is Placeholder and (work := own._work) is not None:
                if (
                    autograd_context() == work.permit.context
                    and (taken := work.take(own, function, args, kwargs)) is not None
                ):
                    return taken
                if function in _KNOWN_BEFOREHAND:
                    return private.call_without_torch_function(function, *args, **kwargs)
                if is_identity(function, args[1:], kwargs):
                    return own
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Also for callers in C++, which pass `__torch_function__` by."""
        args, kwargs = pytree.tree_map(_materialise_within, (args, kwargs or {}))
        return function(*args, **kwargs)


def materialise(value: Any) -> Any:
    if type(value) is not Placeholder:
        return value
    if (work := value._work) is None:
        return value._value
    if work.is_in_context():
        return value._settle(work.compute())
    with torch.inference_mode(False), torch.set_grad_enabled(work.permit.context[0]):
        return value._settle(work.compute())


def _materialise_within(value: Any) -> Any:
    """pytree does not look into other libraries' lists and tuples, and torch does."""
    if isinstance(value, list | tuple) and any(type(item) is Placeholder for item in value):
        return list(map(materialise, value))
    return materialise(value)


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "a fused layer's output went straight into a custom autograd function, on a path that "
        f"conversion did not see, and its gradient would be lost. {_FIX}"
    )


# Ops get the value, so only such a function ever sends a placeholder a gradient.
_TRAP = OrderedDict({0: _refuse_gradient})
