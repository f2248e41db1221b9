"""State dicts for a file: with all classes for one writer, or with a rank's own for each."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..head.shards._holders import splits_of
from ..head.shards._optimizer_state import note_places, with_rows
from ..head.shards._shard import unwrap
from ..head.shards._split import Split
from ..head.shards._watch import splits_in
from ..runtime import _torch_private as private
from ..runtime._hosts import require_all_ranks


def whole_state_dict(model: nn.Module | Optimizer) -> dict[str, Any]:
    """The state dict of a model or an optimiser with the classes of all ranks, joined on the CPU.

    Call it on every rank. Any rank can then save it, and any number of ranks load it.
    """
    is_model = isinstance(model, nn.Module)
    owners: Any = ([model], []) if is_model else ([], [model])
    with whole_states(owners[0], owners[1], "whole_state_dict", keep=True, weights=is_model):
        return model.state_dict()


def local_state_dict(model: nn.Module | Optimizer) -> dict[str, Any]:
    """The state dict of a model or an optimiser with this rank's classes, for this rank's own file.

    Every rank must save one. It says which classes it holds, so another rank refuses it.
    """
    state = model.state_dict()
    if isinstance(model, nn.Module):
        state.update({key: unwrap(value) for key, value in state.items()})
        return state
    splits = splits_in(model)
    state = with_rows(model, state, splits, _plain, _plain)
    note_places(model, state, splits)
    return state


def _plain(value: Tensor, _: Split) -> Tensor:
    return value.detach()


@contextmanager
def whole_states(
    models: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    what: str,
    *,
    keep: bool,
    weights: bool = True,
) -> Iterator[None]:
    """Every rank enters. Inside, `state_dict()` is whole on those that `keep`, with no exchange."""
    splits = splits_of(nn.ModuleList(models))
    splits |= {p: split for each in optimizers for p, split in splits_in(each).items()}

    def gather(own: Tensor, split: Split) -> Tensor:
        if not split.is_shared():
            return own
        shape = (split.num_classes, *own.shape[1:])
        whole = torch.empty(shape, dtype=own.dtype, device="cpu") if keep else None
        split.gather(own, whole)
        return own if whole is None else whole

    for group in dict.fromkeys(split.group() for split in splits.values()):
        require_all_ranks(group, what)
    wholes = {t: gather(t.detach(), split) for t, split in splits.items() if weights}
    states = [with_rows(each, each.state_dict(), splits, gather) for each in optimizers]
    with ExitStack() as hooks:
        if keep:
            for module in nn.ModuleList(models).modules():
                own = private.own_parameters(module) | private.own_buffers(module)
                if named := {n: wholes[t] for n, t in own.items() if t in wholes}:
                    hooks.enter_context(module.register_state_dict_post_hook(_showing(named)))
            for each, state in zip(optimizers, states, strict=True):
                hooks.enter_context(each.register_state_dict_post_hook(lambda *_, s=state: s))  # type: ignore[misc]
        yield


def _showing(wholes: dict[str, Tensor]) -> Any:
    def hook(_: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
        metadata.pop("classes", None)
        shown = {id(unwrap(value)) for value in state.values()}
        for name, whole in wholes.items():
            if prefix + name in state:
                # safetensors refuses a tied weight, and its loaders would miss a dropped one.
                state[prefix + name] = whole.clone() if id(whole) in shown else whole

    return hook
