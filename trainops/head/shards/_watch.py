"""The live modules that hold classes, and the hooks by which their gradients and steps are seen."""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...runtime._dtypes import wide
from ...runtime._groups import stack_ranks
from ...runtime._trees import map_leaves
from . import _drift, _first_step
from ._optimizer_state import as_own, check_places, own_rows, parameters_of, with_rows
from ._shard import Shard
from ._split import HoldsClasses, Split, holder_of, keep_from_pickles

_STEPS_A_REPORT = 4  # each reads all replicas once


class Watch:
    """Of one module's sharded tensors, for as long as they are the same objects on one device."""

    def __init__(self, holder: HoldsClasses, tensors: list[Tensor], is_head: bool) -> None:
        self.split, self.is_head, self.identity = holder._split(), is_head, _identity(tensors)
        self.has_compared_weights = False
        first = tensors[0]
        with torch.inference_mode(False):
            self.report = _drift.blank_report(first.device)
            self.sample = first.new_zeros(_drift.SAMPLED_ROWS, dtype=wide(first.dtype))
        self._hooks = []
        for tensor in tensors:
            keep_from_pickles(tensor, self.split)
            if self.split.is_shared() and tensor.is_leaf and tensor.is_floating_point():
                hook = functools.partial(self._after_backward, tensor is first)
                self._hooks.append(_hook_even_if_frozen(tensor, hook))

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def compare_weights(self, rows: Tensor) -> None:
        if rows.requires_grad and not _is_capturing(rows):
            _first_step.refuse_copied_weights(rows, self.split)
            self.has_compared_weights = True

    @torch.no_grad()
    def _after_backward(self, is_first: bool, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        if is_first:
            _drift.sample_rows(gradient, self.sample)
        if self.is_head or _is_in_a_head(parameter):
            return
        # No exchange of a head's carries the report, nor tells a gradient scaler of an overflow.
        values = _drift.values_of(gradient)
        overflow = values.sum(dtype=wide(values.dtype)).isfinite().logical_not()
        found = stack_ranks(torch.cat([self.report, overflow[None]]), self.split.group())
        values[:1].masked_fill_(found[:, -1].any(), math.nan)
        _drift.check_reports(found[:, :-1], self.report)


# A copy has None until its tensors are there and it is first used.
_watches: WeakKeyDictionary[nn.Module, Watch | None] = WeakKeyDictionary()


def watch_later(module: nn.Module, split: Split) -> None:
    _watches.setdefault(module, None)
    if not split.is_whole or getattr(module, "sparse_grad", False):
        _hook_optimizers()


def watch_copy(holder: HoldsClasses, memo: dict[int, Any]) -> None:
    """During a deepcopy, of the module that has this mark."""
    for module in list(_watches):
        if holder_of(module) is holder and id(module) in memo:
            watch_later(memo[id(module)], holder._split())


def watch(module: nn.Module) -> Watch:
    """Starts anew where the module has been split, moved, or given other tensors."""
    holder, current = holder_of(module), _watches.get(module)
    assert holder is not None
    tensors = [getattr(module, name) for name in holder._sharded_names()]
    if current is None or current.identity != _identity(tensors):
        if current is not None:
            current.release()
        _watches[module] = current = Watch(holder, tensors, is_head=holder is module)
        if current.is_head:
            module._report = current.report  # where the compiler sees it
        if current.split.is_shared() or getattr(module, "sparse_grad", False):
            _hook_optimizers()
    return current


def sharded_parameters(among: list[Tensor]) -> dict[Tensor, list[tuple[nn.Module, Watch]]]:
    """Those that a live module holds as its classes, in whichever model, in the given order."""
    holders: dict[Tensor, list[nn.Module]] = {}
    for module in list(_watches):
        if (holder := holder_of(module)) is not None:
            for name in holder._sharded_names():
                holders.setdefault(getattr(module, name), []).append(module)
    return {p: [(module, watch(module)) for module in holders[p]] for p in among if p in holders}


def splits_in(optimizer: Optimizer) -> dict[Tensor, Split]:
    found = sharded_parameters(parameters_of(optimizer))
    return {parameter: holders[0][1].split for parameter, holders in found.items()}


def _identity(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    return [(id(tensor), tensor.shape, tensor.device, tensor.dtype) for tensor in tensors]


def _is_in_a_head(parameter: Tensor) -> bool:
    heads = (each for each in list(_watches.values()) if each is not None and each.is_head)
    return any(id(parameter) == entry[0] for head in heads for entry in head.identity)


def _hook_even_if_frozen(tensor: Tensor, hook: Any) -> Any:
    trains = tensor.requires_grad
    with torch.inference_mode(tensor.is_inference()):
        handle = tensor.requires_grad_().register_post_accumulate_grad_hook(hook)
        tensor.requires_grad_(trains)
    return handle


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@dataclass
class _Training:
    """What is known of an optimiser."""

    groups: int = 0  # how many it had when it was checked
    steps: int = 0
    has_hooks: bool = False
    modules: list[tuple[nn.Module, Tensor]] = field(default_factory=list)  # with a sharded tensor
    under_ddp: dict[Split, tuple[set[Tensor], set[Tensor]]] = field(default_factory=dict)
    due: list[tuple[nn.Module, Watch, Tensor]] = field(default_factory=list)  # with a factor


_trainings: WeakKeyDictionary[Optimizer, _Training] = WeakKeyDictionary()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if (training := _trainings.get(optimizer)) is None:
        training = _trainings[optimizer] = _Training()
    if training.groups != len(optimizer.param_groups):
        _begin(optimizer, training)
    training.due = []
    for module, parameter in training.modules:
        if training.steps % _STEPS_A_REPORT == 0 or _is_capturing(parameter):
            with torch.no_grad():
                each = watch(module)
                is_sampled = id(parameter) == each.identity[0][0]
                factor = _drift.common_factor(each.sample, parameter.grad if is_sampled else None)
            training.due.append((module, each, factor))
    training.steps += 1


@torch.compiler.disable
@torch.no_grad()
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (training := _trainings.get(optimizer)) is None:
        return
    for module, each, factor in training.due:
        equal, others = training.under_ddp[each.split]
        candidates = list(equal.union(parameters_of(optimizer)) - others)
        sharded = sharded_parameters(candidates)
        replicas = [p for p in candidates if p not in sharded and _drift.may_be_replica(p)]
        if os.environ.get("TRAINOPS_CHECK_REPLICAS") == "0":
            replicas = []
        elif each.is_head and module.class_weight is not None:
            replicas.append(module.class_weight)  # type: ignore[arg-type]
        exact, rounded = ([p for p in replicas if (p in equal) == is_in] for is_in in (True, False))
        _drift.write_report(each.report, exact, rounded, factor)


def _begin(optimizer: Optimizer, training: _Training) -> None:
    """Before its first step, and the first after it has loaded a state or got another group."""
    sharded, splits = sharded_parameters(parameters_of(optimizer)), splits_in(optimizer)
    modules: dict[nn.Module, Tensor] = {}
    for group in optimizer.param_groups if sharded else ():
        check_places(group, group, splits)
        for parameter in (parameter for parameter in group["params"] if parameter in sharded):
            gradient = parameter.grad  # None if a closure is still to make it
            samples = any(getattr(m, "sparse_grad", False) for m, _ in sharded[parameter])
            if samples and parameter.requires_grad if gradient is None else gradient.is_sparse:
                _first_step.refuse_dense_only(optimizer, group)
            if splits[parameter].is_shared() and not _is_capturing(parameter):
                _check(optimizer, group, parameter, sharded[parameter][0][1])
            if splits[parameter].is_shared():
                modules = {module: parameter for module, _ in sharded[parameter]} | modules
    for split in {splits[parameter] for parameter in modules.values()}:
        training.under_ddp[split] = _drift.under_ddp(split.group())  # type: ignore[arg-type]
    if modules and not training.has_hooks:
        optimizer.register_state_dict_post_hook(_show_shards, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_take_own_rows)
        training.has_hooks = True
    training.modules = list(modules.items())
    training.groups, training.steps = len(optimizer.param_groups), 0


def _check(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, each: Watch) -> None:
    _first_step.refuse_mixing(optimizer, group, parameter)
    each.compare_weights(parameter)

    def own(_: Any, value: Any) -> Any:
        rows = own_rows(value, each.split) if isinstance(value, Tensor) else None
        return value if rows is None else rows

    # A state that was loaded before the hooks were there may have all classes.
    if parameter in optimizer.state:
        optimizer.state[parameter] = map_leaves(own, optimizer.state[parameter])
    _first_step.refuse_copied_state(optimizer.state.get(parameter), parameter, each.split)


def _show_shards(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    def unpicklable(value: Tensor, split: Split) -> Tensor:
        return keep_from_pickles(value.detach(), split)

    return with_rows(optimizer, saved, splits_in(optimizer), Shard.of, unpicklable)


def _take_own_rows(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    own = as_own(optimizer, saved, splits_in(optimizer))
    _trainings[optimizer].groups = 0
    return own
