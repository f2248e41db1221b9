"""Tells whether a saved state is of an optimiser's own kind."""

from typing import Any

from torch.optim import Optimizer

# torch's optimisers fill these in where a saved state lacks them.
_SWITCHES = frozenset(
    {"amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable"}
    | {"foreach", "fused", "maximize", "nesterov"}
)
# Among torch's relatives of Adam, these tell the kinds apart.
_TRAITS = frozenset({"amsgrad", "decoupled_weight_decay", "momentum_decay"})
_LACKED_BY_SPARSE_SGD = ("dampening", "nesterov", "maximize")


def kind_of(optimizer: Optimizer) -> str:
    """Trainers wrap it. On dense gradients, SparseSGD is SGD."""
    name = type(getattr(optimizer, "optimizer", optimizer)).__name__
    return "SGD" if name == "SparseSGD" else name


def check_kind(optimizer: Optimizer, saved: dict[str, Any], kind: str | None = None) -> None:
    """`kind` is the one that saved this state dict, where that is known."""
    groups, own = saved["param_groups"], optimizer.defaults.keys()
    names = {name for state in saved["state"].values() if isinstance(state, dict) for name in state}
    lacks = {name for group in groups for name in own if name not in group} - _SWITCHES
    others = {name for group in groups for name in _TRAITS & (own ^ group.keys())}
    if (state_names := getattr(optimizer, "_state_names", None)) is not None:
        others |= {name for group in groups for name in _LACKED_BY_SPARSE_SGD if group.get(name)}
        others |= names - state_names
    elif kind is not None and kind != "SGD":
        lacks = others = set()
    if kind not in (None, kind_of(optimizer)):
        cause = f"is of {kind}"
    elif lacks or others:
        cause = f"lacks the options {sorted(lacks)}" if lacks else f"differs in {sorted(others)}"
    else:
        return
    raise ValueError(
        f"the saved state is of another kind of optimiser than {type(optimizer).__name__}: it "
        f"{cause}. Use the kind that was saved, or load the weights without the optimiser."
    )
