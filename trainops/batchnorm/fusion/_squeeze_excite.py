"""Finds `x * f(mean(x))` among listed steps, and gives the mean and the product to the kernels.

Nothing is put off, so each step still runs in its turn. What the kernels decline, torch runs.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime import _extension
from ..paths._nccl import native_op
from ._straight import Listing, NotStraight, Step, Value, Watched, mean_of

_PLANES = (2, 3), (3, 2), (-2, -1), (-1, -2)


def is_squeeze_excite(module: nn.Module, ours: type) -> bool:
    """Hooks that are methods of `ours` do not count as watching."""
    listing = Listing((), ours)
    try:
        listing.of(module)
    except (NotStraight, Watched):
        return False
    return bool(_pairs(listing.steps))


def with_kernels(steps: list[Step]) -> list[Step]:
    changed = {}
    for mean, product in _pairs(steps):
        x = mean.args[0]
        is_x_first = product.args[0] is x
        squeeze = partial(_squeeze, mean.function, mean.args[1:], mean.kwargs)
        changed[mean.result] = Step(squeeze, (x,), {}, mean.result)
        arguments = x, product.args[is_x_first], mean.result
        excite = partial(_excite, product.function, is_x_first)
        changed[product.result] = Step(excite, arguments, {}, product.result)
    return [changed.get(step.result, step) for step in steps]


def _pairs(steps: list[Step]) -> list[tuple[Step, Step]]:
    """Each mean over planes, with the next product of its input."""
    means, pairs = {}, []
    for step in steps:
        if _is_mean(step):
            means[step.args[0]] = step
        elif _is_product(step) and (found := [x for x in step.args if x in means]):
            pairs.append((means.pop(found[0]), step))
    return pairs


def _is_mean(step: Step) -> bool:
    options = step.args[1:]
    if not step.args or type(step.args[0]) is not Value or Value in map(type, options):
        return False
    if step.function is F.adaptive_avg_pool2d:
        return not step.kwargs and options in ((1,), ((1, 1),))
    given = dict(zip(("dim", "keepdim"), options, strict=False)) | step.kwargs
    is_over_planes = any(given == {"dim": dim, "keepdim": True} for dim in _PLANES)
    return is_over_planes and step.function in (mean_of, torch.mean)


def _is_product(step: Step) -> bool:
    is_plain = not step.kwargs and [*map(type, step.args)] == [Value, Value]
    return is_plain and step.function in (operator.mul, torch.mul)


def _may_fit(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.is_cuda
        and x.is_contiguous(memory_format=torch.channels_last)
        and _extension.available("batchnorm")
    )


def _squeeze(function: Callable[..., Any], options: tuple[Any, ...], named: Any, x: Any) -> Any:
    mean = native_op("squeeze")(x) if _may_fit(x) else None
    return function(x, *options, **named) if mean is None else mean


def _excite(function: Callable[..., Any], is_x_first: bool, x: Any, scale: Any, mean: Any) -> Any:
    fits = _may_fit(x) and type(scale) is Tensor and type(mean) is Tensor
    if fits and (y := native_op("excite")(x, scale, mean)) is not None:
        return y
    return function(x, scale) if is_x_first else function(scale, x)
