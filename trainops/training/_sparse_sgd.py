"""SGD for a head that samples its classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from ..loss._stages import has_short_cuts
from ..runtime import _torch_private as private
from ._optimizers import check_kind


class SparseSGD(torch.optim.Optimizer):
    """SGD whose momentum and weight decay touch only the rows that a sparse gradient holds.

    torch's SGD refuses weight decay there, and its momentum grows to cover every row. On dense
    gradients the two are the same, so one optimiser serves the backbone and the head.
    """

    _state_names = frozenset({"momentum_buffer"})

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        super().__init__(params, defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_kind(self, state_dict)
        super().load_state_dict(state_dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                used = [p for p in group["params"] if p.grad is not None]
                if dense := [p for p in used if not p.grad.is_sparse]:
                    self._update_whole(dense, group)
                for parameter in (p for p in used if p.grad.is_sparse):
                    self._update_rows(parameter, parameter.grad, group)
        return loss

    def _velocity(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]

    def _update_whole(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Through torch's own update, which launches a few kernels for all parameters."""
        sgd(
            parameters,
            [parameter.grad for parameter in parameters],
            [self._velocity(p) if group["momentum"] else None for p in parameters],
            lr=group["lr"],
            momentum=group["momentum"],
            weight_decay=group["weight_decay"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    def _update_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        lr, momentum, decay = group["lr"], group["momentum"], group["weight_decay"]
        if gradient.sparse_dim() != 1:
            raise ValueError("SparseSGD needs gradients that are sparse in their rows only.")
        velocity = self._velocity(parameter) if momentum else None
        # Coalescing would wait for the GPU. A row that comes twice is set twice to the same value.
        (rows,), gradient = private.sparse_entries(gradient)
        if _fits_kernel(parameter, velocity, rows, gradient):
            arguments = parameter, velocity, rows, gradient, float(lr), momentum, decay
            torch.ops._trainops_cross_entropy.update_rows(*arguments)
            torch.autograd.graph.increment_version(parameter)
            return
        weights = parameter[rows]
        if velocity is None:
            parameter[rows] = weights.mul_(1 - lr * decay)
            parameter.index_add_(0, rows, gradient, alpha=-lr)
        else:
            velocity[rows] = velocity[rows].mul_(momentum).add_(weights, alpha=decay)
            velocity.index_add_(0, rows, gradient)
            parameter[rows] = weights.sub_(velocity[rows], alpha=lr)


def _fits_kernel(weight: Tensor, velocity: Tensor | None, rows: Tensor, gradient: Tensor) -> bool:
    return (
        weight.dim() == 2
        and weight.dtype == gradient.dtype
        and weight.dtype in (torch.float32, torch.float64)
        and not torch.are_deterministic_algorithms_enabled()  # it adds repeated rows in any order
        and has_short_cuts(weight, rows, gradient, weight if velocity is None else velocity)
    )
