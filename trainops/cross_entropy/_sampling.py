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
        state = self.state[parameter]
        if group["momentum"] and not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        tensors = [parameter, *state.values()]
        if not gradient.is_sparse:
            _descend(group, gradient, *tensors)
            return
        gradient = gradient.coalesce()
        rows = tuple(gradient.indices())
        touched = [tensor[rows] for tensor in tensors]
        _descend(group, gradient.values(), *touched)
        for tensor, values in zip(tensors, touched, strict=True):
            tensor[rows] = values


def _descend(
    group: dict[str, Any], gradient: Tensor, values: Tensor, velocity: Tensor | None = None
) -> None:
    if group["weight_decay"]:
        gradient = gradient.add(values, alpha=group["weight_decay"])
    if velocity is not None:
        gradient = torch.add(gradient, velocity, alpha=group["momentum"], out=velocity)
    values.sub_(gradient, alpha=group["lr"])
