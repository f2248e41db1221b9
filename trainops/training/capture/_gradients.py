"""One lasting gradient for each parameter, outside the pool, which all graphs of a step share.

Through it, one graph accumulates onto another's gradients, and the eager optimiser finds them.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ...runtime import _torch_private as private

Gradients = list[Tensor | None]


class GradientHomes:
    def __init__(
        self, known: dict[Tensor, Tensor], leaves: Sequence[Tensor], dense: Collection[int]
    ) -> None:
        for leaf in leaves:
            if leaf not in known and _is_dense(leaf.grad):
                known[leaf] = leaf.grad  # type: ignore[assignment]
            elif leaf not in known and id(leaf) in dense:
                known[leaf] = torch.empty_like(leaf)
        self._leaves, self._homes = leaves, [known.get(leaf) for leaf in leaves]

    def settle(self) -> Gradients:
        """Moves each dense gradient to its home. Returns them all."""
        moves = [
            (leaf, gradient, home)
            for leaf, home in zip(self._leaves, self._homes, strict=True)
            if (gradient := leaf.grad) is not home and home is not None and _is_dense(gradient)
        ]
        # DDP's gradients may be views of its buckets, made anew.
        copies = [(home, g) for _, g, home in moves if g.data_ptr() != home.data_ptr()]  # type: ignore[union-attr]
        if copies:
            with torch.no_grad():
                private.foreach_copy_(*map(list, zip(*copies, strict=True)))
        for leaf, gradient, home in moves:
            if torch.cuda.is_current_stream_capturing():
                gradient.data = home  # type: ignore[union-attr]  # the step may still hold it
            leaf.grad = home
        return [leaf.grad for leaf in self._leaves]

    def assign(self, gradients: Gradients) -> None:
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            if leaf.grad is not gradient:
                leaf.grad = gradient


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse
