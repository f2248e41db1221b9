"""Partial FC: a step over the batch's classes and a random few of the others."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT


def sample_classes(columns: Tensor, classes: int, rate: float) -> tuple[Tensor, Tensor]:
    """Draws from a shard's `classes`, always with those in `columns`.

    Returns the drawn classes in order, and each column's place among them, or -1.
    """
    positive = (columns >= 0) & (columns < classes)
    priority = torch.rand(classes + 1, device=columns.device)
    # The extra cell takes the other shards' labels.
    priority = priority.index_fill_(0, columns.where(positive, classes), 2)[:classes]
    count = math.ceil(rate * classes)
    if count < len(columns):  # only then can the positives outnumber it, so only then wait
        count = max(count, int((priority == 2).sum()))
    drawn = priority.topk(count, sorted=False).indices.sort().values
    return drawn, torch.searchsorted(drawn, columns).where(positive, -1)


def take_rows(parameter: Tensor, rows: Tensor, sparse_grad: bool) -> Tensor:
    if not sparse_grad:
        return parameter.index_select(0, rows)
    if parameter.dim() == 1:
        return parameter.gather(0, rows, sparse_grad=True)
    return F.embedding(rows, parameter, sparse=True)


class SparseSGD(torch.optim.Optimizer):
    """SGD whose momentum and weight decay touch only the rows that a sparse gradient holds.

    torch's SGD refuses weight decay there, and its momentum grows to cover every row. On dense
    gradients the two are the same, so one optimiser serves the backbone and the head.
    """

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        lr, momentum, decay = group["lr"], group["momentum"], group["weight_decay"]
        if gradient.is_sparse and gradient.sparse_dim() != 1:
            raise ValueError("SparseSGD needs gradients that are sparse in their rows only.")
        if momentum and not self.state[parameter]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        velocity = self.state[parameter]["momentum_buffer"] if momentum else None
        if not gradient.is_sparse:
            change = gradient.add(parameter, alpha=decay)
            if velocity is not None:
                change = velocity.mul_(momentum).add_(change)
            parameter.sub_(change, alpha=lr)
            return
        # Coalescing would wait for the GPU. A row that comes twice is set twice to the same value.
        rows, gradient = gradient._indices()[0], gradient._values()
        weights = parameter[rows]
        if velocity is None:
            parameter[rows] = weights.mul_(1 - lr * decay)
            parameter.index_add_(0, rows, gradient, alpha=-lr)
        else:
            velocity[rows] = velocity[rows].mul_(momentum).add_(weights, alpha=decay)
            velocity.index_add_(0, rows, gradient)
            parameter[rows] = weights.sub_(velocity[rows], alpha=lr)
