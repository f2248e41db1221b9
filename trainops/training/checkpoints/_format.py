"""What saving and loading share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...head.shards._holders import named_tensors
from ...head.shards._shard import Shard, unwrap
from ...head.shards._split import Split
from ...head.shards._watch import watched_parameters
from .._optimizers import parameters_of

VERSION = 1
VERSION_KEY = "trainops_checkpoint_version"
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def listed(
    optimizer: Optimizer | Sequence[Optimizer], splits: dict[Tensor, Split]
) -> Sequence[Optimizer]:
    """Refuses an optimiser of classes that the model does not hold."""
    optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    watched = watched_parameters()
    for each in optimizers:
        for parameter in parameters_of(each):
            if parameter in watched and parameter not in splits:
                module, watch = watched[parameter]
                if watch.split.is_shared():
                    raise ValueError(
                        f"the optimiser trains a sharded {type(module).__name__} that is not in "
                        'the model. Pass both, as nn.ModuleDict({"backbone": ..., "head": ...}).'
                    )
    return optimizers


def model_state(
    model: nn.Module, splits: dict[Tensor, Split]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state dict with every shard shown, tied ones too, and the model's tensor for each key."""
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    state = get_model_state_dict(model)
    by_name = {_unwrapped(name): tensor for name, tensor in named_tensors(model)}
    tensors = {key: by_name[_unwrapped(key)] for key in state if _unwrapped(key) in by_name}
    for key, tensor in tensors.items():
        if tensor in splits:
            state[key] = Shard.of(unwrap(state[key]), splits[tensor])  # type: ignore[assignment]
    return state, tensors


def _unwrapped(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raises a rank's own error in place of torch's wrapper, which is not even an Exception."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise error from wrapper
