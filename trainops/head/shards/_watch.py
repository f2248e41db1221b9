"""Watches the first step for code that takes a rank's rows to be the same on every rank.

Until an optimiser has stepped on it, a sharded parameter's gradient is a tensor subclass that
sees who scales it. After that, all that remains is a look-up or two in each step.
"""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...runtime import _torch_private as private
from ...runtime._callers import callers
from ...runtime._groups import stack_ranks
from . import _lone_saves
from ._split import Split

_CLIP_FIX = "Use trainops.clip_grad_norm_(model, max_norm), or train through trainops.trainers."
_SCALINGS = {"mul_", "__imul__", "_foreach_mul_"}
_DENSE_ONLY = (
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
    *(optim.Adadelta, optim.Adafactor, optim.ASGD),
)
# By name, since most come from other libraries. Each mixes the rows of a parameter.
_NOT_ELEMENTWISE = ("adafactor", "lamb", "lars", "muon", "shampoo", "soap", "novograd")


@dataclass
class _Watch:
    split: Split
    names: tuple[str, ...]
    first_id: int  # tells when the module has been given another parameter
    hooks: list[Any] = field(default_factory=list)
    compared: bool = False


_watches: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()
_checked: WeakSet[Optimizer] = WeakSet()
# The optimisers that hold a sharded parameter, and whether their first step is still to end.
_stepping: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()


def watch(module: nn.Module, split: Split, names: tuple[str, ...]) -> None:
    if (old := _watches.get(module)) is not None:
        _release(old)
    tensors = [getattr(module, name) for name in names]
    _watches[module] = new = _Watch(split, names, id(tensors[0]))
    if split.is_shared() or getattr(module, "sparse_grad", False):
        _hook_optimizers()
    if split.is_shared():
        trained = (tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf)
        new.hooks = [tensor.register_post_accumulate_grad_hook(_disguise) for tensor in trained]


def keep_watching(
    module: nn.Module,
    first: Tensor,
    split: Callable[[], Split],
    names: Callable[[], tuple[str, ...]],
) -> None:
    """For a forward pass: starts on a copy of a module, and on parameters that are new."""
    current = _watches.get(module)
    if current is None or current.first_id != id(first):
        watch(module, split(), names())
    if not (current := _watches[module]).compared and module.training:
        _compare_shards(current, first)


def watched_parameters() -> dict[Tensor, tuple[nn.Module, _Watch]]:
    """Of every live module that holds classes, in whichever model."""
    return {
        getattr(module, name): (module, each)
        for module, each in list(_watches.items())
        for name in each.names
    }


def _release(each: _Watch) -> None:
    while each.hooks:
        each.hooks.pop().remove()


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class _WatchedGradient(Tensor):
    factor: Tensor | float = 1.0  # the last that it was scaled by

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with private.plain_tensor_functions():
            if name in ("__deepcopy__", "__reduce_ex__"):
                args = (args[0].detach(), *args[1:])
            elif name in _SCALINGS and len(args) > 1:
                _note_scaling(*args[:2])
            return func(*args, **(kwargs or {}))


def _disguise(parameter: Tensor) -> None:
    gradient = parameter.grad
    if type(gradient) is Tensor and not gradient.is_sparse and not _is_capturing(gradient):
        parameter.grad = gradient.as_subclass(_WatchedGradient)


def _note_scaling(scaled: Any, factor: Any) -> None:
    # By the caller and not the factor, which is 1 on all ranks until the norm first grows large.
    for module, frame in callers():
        library = module.partition(".")[0]
        is_clipping = frame.f_code.co_name == "clip_grad_norm_"
        is_foreign = library in ("torch", "accelerate")
        if is_clipping and is_foreign and frame.f_locals.get("max_norm") != math.inf:
            raise RuntimeError(
                f"{library}'s clip_grad_norm_ sees only this rank's classes, so each rank would "
                f"clip by another factor. {_CLIP_FIX}"
            )
    if isinstance(factor, float) or (isinstance(factor, Tensor) and factor.numel() == 1):
        for gradient in [scaled] if isinstance(scaled, Tensor) else scaled:
            if isinstance(gradient, _WatchedGradient):
                gradient.factor = factor


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _held_by(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any], nn.Module, _Watch]]:
    watched = watched_parameters()
    groups = optimizer.param_groups
    return [(p, group, *watched[p]) for group in groups for p in group["params"] if p in watched]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _checked:
        return
    for parameter, group, module, each in _held_by(optimizer):
        gradient = parameter.grad  # None if a closure is still to make it
        expects_sparse = getattr(module, "sparse_grad", False) and parameter.requires_grad
        if expects_sparse if gradient is None else gradient.is_sparse:
            _refuse_dense_only(optimizer, group)
        if each.split.is_shared():
            _refuse_mixing(optimizer)
            _stepping[optimizer] = True
            if not each.compared:
                _compare_shards(each, parameter)
    _checked.add(optimizer)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (is_first := _stepping.get(optimizer)) is None:
        return
    if is_first:
        _end_watch(optimizer)
    _lone_saves.refuse_unanswered_saves()


def _end_watch(optimizer: Optimizer) -> None:
    held = [entry for entry in _held_by(optimizer) if not _is_capturing(entry[0])]
    # A step that only makes the optimiser's state, or that precedes backward, does not count.
    _stepping[optimizer] = any(each.hooks and p.requires_grad for p, _, _, each in held)
    for parameter, _, _, each in held:
        gradient = parameter.grad
        if gradient is not None and (gradient.is_sparse or type(gradient) is _WatchedGradient):
            _release(each)
        if isinstance(gradient, _WatchedGradient):
            parameter.grad = gradient.detach()
            _compare_factors(torch.as_tensor(gradient.factor), parameter, each.split)


def _compare_factors(factor: Tensor, parameter: Tensor, split: Split) -> None:
    own = factor.detach().reshape(()).to(parameter.device, torch.float32)
    factors = stack_ranks(own, split.group())
    if not torch.allclose(factors, factors[0], rtol=1e-4, atol=0, equal_nan=True):
        raise RuntimeError(
            f"the ranks scaled their classes' gradients by different factors, {factors.tolist()}, "
            f"as clipping by one rank's norm does. {_CLIP_FIX}"
        )


def _refuse_dense_only(optimizer: Optimizer, group: dict[str, Any]) -> None:
    is_limited = isinstance(optimizer, optim.SGD | optim.Adagrad)
    option = next((name for name in ("weight_decay", "fused") if group.get(name)), None)
    if isinstance(optimizer, _DENSE_ONLY) or (is_limited and option):
        raise RuntimeError(
            f"{type(optimizer).__name__}{f' with {option}' if is_limited else ''} cannot use the "
            "gradient of a head with sparse_grad=True. Give the head trainops.SparseSGD or "
            "torch.optim.SparseAdam, or leave out sparse_grad."
        )


def _refuse_mixing(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    fix = "Give the head an elementwise optimiser of its own, such as SGD or Adam."
    if hasattr(optimizer, "consolidate_state_dict"):
        raise RuntimeError(f"{name} would copy one rank's classes over those of the others. {fix}")
    if isinstance(optimizer, optim.LBFGS):
        raise RuntimeError(f"{name} would take another step on each rank. {fix}")
    if any(kind in name.lower() for kind in _NOT_ELEMENTWISE):
        warnings.warn(
            f"{name} sees only this rank's classes, so its step is not that of one process. {fix}",
            stacklevel=2,
        )


@torch.no_grad()
def _compare_shards(each: _Watch, rows: Tensor) -> None:
    if _is_capturing(rows):
        return
    each.compared = True
    if (group := each.split.group()) is None or not 1 < group.size() <= each.split.num_classes:
        return
    first_rows = stack_ranks(rows[0].flatten(), group)
    is_constant = (first_rows[0] == first_rows[0, 0]).all()
    if not is_constant and (first_rows == first_rows[0]).all():
        warnings.warn(
            "every rank's classes start with the same weights, as after nn.init under one seed, "
            "or after DDP copied them. Give the head an init=, and keep it out of DDP.",
            stacklevel=2,
        )
