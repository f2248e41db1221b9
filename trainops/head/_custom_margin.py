"""A margin that is the user's own function, differentiated by autograd."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._margins import SMALLEST_SINE, Margin

_LARGEST_COSINE = math.sqrt(1 - SMALLEST_SINE**2)  # where acos still has a finite slope


@dataclass(frozen=True, init=False, eq=False)
class CustomMargin(Margin):
    """The target's logit is scale * function(cosine, label). All others are scale * cosine.

    `margin_factor` scales the change that the function makes. The function runs in every step, so
    under `torch.compile` and `capture_step` the head runs eagerly between the graphs.

    Args:
        function: takes one sample's cosine with its own class, and that class's id, as tensors of
            no dimension, and returns the cosine with the margin. It runs for the whole batch under
            `torch.vmap`, so it chooses with `torch.where`, not with `if`. Autograd gives its
            derivative, and `detach` works as usual. The cosine stays 5e-7 away from -1 and 1, so
            that `acos` has a finite slope. It may not use tensors that need a gradient.
        scale: multiplies every cosine.
    """

    function: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], scale: float = 64.0) -> None:
        if not callable(function):
            raise TypeError(f"CustomMargin takes a function of (cosine, label), not {function!r}.")
        object.__setattr__(self, "function", function)
        super().__init__(scale)

    # A function can be any callable, also one that has no hash.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not cosine.numel():
            return cosine, cosine
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(cosine.device.type, enabled=False),
            # A checkpoint around the head must not take this graph for a part of its own.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            given = cosine.clamp(-_LARGEST_COSINE, _LARGEST_COSINE).flatten().requires_grad_()
            result = self._call(given, labels.flatten().clone())
            slope = torch.autograd.grad(result.sum(), given)[0].view(cosine.shape)
        change = (result.detach() - given.detach()).view(cosine.shape)
        return cosine + factor * change, 1 + factor * (slope - 1)

    def _call(self, cosines: Tensor, labels: Tensor) -> Tensor:
        try:
            result = torch.vmap(self.function, randomness="different")(cosines, labels)
        except Exception as error:
            error.add_note(
                "CustomMargin calls its function under torch.vmap, with one sample's cosine and "
                "label as tensors of no dimension. Choose with torch.where, and return one cosine."
            )
            raise
        if not isinstance(result, Tensor) or result.shape != cosines.shape:
            raise ValueError("a CustomMargin's function must return one cosine, of no dimension.")
        leaves = _leaves_behind(result)
        if any(leaf is not cosines for leaf in leaves):
            raise ValueError(
                "a CustomMargin's function uses a tensor that needs a gradient, and the head gives "
                "it none. Detach that tensor."
            )
        if not leaves:
            raise ValueError(
                "a CustomMargin's function must return a value with a gradient to its cosine. To "
                "apply a margin outside autograd, return cosine + (new - cosine).detach()."
            )
        return result.to(cosines.dtype)


def _leaves_behind(result: Tensor) -> list[Tensor]:
    if result.grad_fn is None:
        return [result] * result.requires_grad
    seen: set[Any] = {result.grad_fn}
    waiting = list(seen)
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    return [node.variable for node in seen if hasattr(node, "variable")]
