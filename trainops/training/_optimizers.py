"""An optimiser's state, and which of it has a row for each class."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..head.shards._split import Split

# torch's optimisers fill these in where a saved state lacks them.
_SWITCHES = frozenset(
    {"amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable"}
    | {"foreach", "fused", "maximize", "nesterov"}
)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_options(
    optimizer: Optimizer, saved_groups: list[dict[str, Any]], states: Iterable[Iterable[str]]
) -> None:
    """Refuses what another kind of optimiser saved. `states` names each parameter's state."""
    lacks = {name for saved in saved_groups for name in optimizer.defaults if name not in saved}
    names = {name for state in states for name in state}
    foreign = names - getattr(optimizer, "_state_names", names)
    if (lacks := lacks - _SWITCHES) or foreign:
        cause = f"lacks the options {sorted(lacks)}" if lacks else f"holds {sorted(foreign)}"
        raise ValueError(
            f"the saved state is of another kind of optimiser than {type(optimizer).__name__}: it "
            f"{cause}. Use the kind that was saved, or load the weights without the optimiser."
        )


def with_sharded_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    splits: dict[Tensor, Split],
    convert: Callable[[Tensor, Split], Tensor],
) -> dict[str, Any]:
    """A copy of the state dict `saved`, with `convert` applied to what has a row for each class."""
    ids = [j for group in saved["param_groups"] for j in group["params"]]
    state = dict(saved["state"])
    for j, parameter in zip(ids, parameters_of(optimizer), strict=False):
        if (split := splits.get(parameter)) is None or j not in state:
            continue
        state[j] = dict(state[j])
        for name, value in state[j].items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                continue
            has_rows = len(value) in (len(parameter), split.num_classes)
            if not has_rows or value.shape[1:] != parameter.shape[1:]:
                raise ValueError(
                    f"{type(optimizer).__name__}'s {name} does not have the shape of the head's "
                    "parameter, so it cannot follow the classes. Give the head an optimiser with "
                    "elementwise state, such as SGD or Adam."
                )
            state[j][name] = convert(value.to_dense() if value.is_sparse else value, split)
    return saved | {"state": state}
