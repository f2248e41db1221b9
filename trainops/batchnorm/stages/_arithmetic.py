"""The four stages in plain torch. The kernels have the same names and arguments.

Statistics travel as one float64 row of 1 + 2 * channels values:
    moments: count, mean per channel, M2 (sum of squared deviations) per channel
    sums:    count, sum of g per channel, sum of g * (x - mean) per channel
where g is the gradient at the input of the activation. An activation that comes first is left to
torch here. Where a mask is False, values count for nothing and come out as zero. `applied` has
the weights and biases that forward used, from which backward computes the activation's input.
"""

from typing import Any

import torch
from torch import Tensor

from ...runtime._dtypes import wide
from ._activations import CURVES, Activation, activate


def collect_moments(x: Tensor, mask: Tensor | None = None) -> Tensor:
    x, count = without_padding(x, mask), _count(x, mask)
    share = 1 / count.clamp_min(1)
    # The second pass also measures how far rounding put the first from the true mean.
    center = (x.detach().sum(_other_dims(x), dtype=wide(x.dtype)) * share).to(wide(x.dtype))
    deviations = without_padding(x - _along_channels(center, x), mask)
    offset = _sum(deviations) * share
    m2 = (_sum(deviations.square()) - count * offset**2).clamp_min(0)
    return torch.cat([count, center + offset, m2])


def transform(
    x: Tensor,
    mask: Tensor | None,
    residual: Tensor | None,
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *activation: Any,
) -> tuple[Tensor, Tensor]:
    """(y, the moments of all `rows` together)."""
    moments = merge_moments(rows)
    z = _affine(_centered(x, mask, moments), moments, weight, bias, eps)
    z = without_padding(z if residual is None else z + residual, mask)
    return _like(x, activate(z, Activation(*activation))), moments


def collect_gradient_sums(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    gate: Tensor | None,
    moments: Tensor,
    applied: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *activation: Any,
) -> tuple[Any, ...]:
    """(sums, dweight, dbias, dslopes, g if there is a gate). `gate` is what `choose_gate` gave."""
    dy, centered = without_padding(dy, mask), _centered(x, mask, moments)
    affine = as_applied(applied, weight, bias)
    g, dslopes = _backward(dy, centered, gate, moments, *affine, eps, Activation(*activation))
    plain, weighted = _sum(g), _sum(g * centered)
    return (
        torch.cat([_count(x, mask), plain, weighted]),
        None if weight is None else (weighted * inverse_deviation(moments, eps)).to(weight.dtype),
        None if bias is None else plain.to(bias.dtype),
        dslopes,
        None if gate is None else torch.empty_like(x).copy_(g),
    )


def input_gradient(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    moments: Tensor,
    sums: Tensor,
    applied: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *activation: Any,
) -> Tensor:
    centered, affine = _centered(x, mask, moments), as_applied(applied, weight, bias)
    g, _ = _backward(dy, centered, None, moments, *affine, eps, Activation(*activation))
    count, plain, weighted = split_row(sums)
    share = 1 / count.clamp_min(1)
    per_deviation = weighted * share * inverse_deviation(moments, eps) ** 2
    dx = g - _along_channels(plain * share, x) - centered * _along_channels(per_deviation, x)
    dx *= _along_channels(scale_of(moments, weight, eps), x)
    return _like(x, without_padding(dx, mask))


def stack_affine(weight: Any, bias: Any) -> Tensor:
    """In the form of `applied`. One of the two may be None."""
    weight = torch.ones_like(bias) if weight is None else weight
    return torch.stack([weight, torch.zeros_like(weight) if bias is None else bias]).double()


def as_applied(applied: Tensor | None, weight: Any, bias: Any) -> tuple[Any, Any]:
    return (weight, bias) if applied is None else (applied[0], applied[1])


def without_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask.unsqueeze(1), values, 0)


def _count(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return mask.sum(dtype=torch.float64)[None]
    return torch.full((1,), x.numel() // x.shape[1], dtype=torch.float64, device=x.device)


def join_row(count: int, first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.new_full((1,), count, dtype=torch.float64), first, second])


def split_row(row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    channels = row.shape[-1] // 2
    return row[..., :1], row[..., 1 : 1 + channels], row[..., 1 + channels :]


def merge_moments(rows: Tensor) -> Tensor:
    counts, means, m2s = split_row(rows)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp_min(1)
    return torch.cat([count, mean, (m2s + counts * (means - mean) ** 2).sum(0)])


def mean_and_variance(moments: Tensor, correction: int = 0) -> tuple[Tensor, Tensor]:
    count, mean, m2 = split_row(moments)
    return mean, m2 / (count - correction).clamp_min(1)


def update_running(
    moments: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> None:
    """Passes over an empty batch, and over channels whose statistics are not finite."""
    if running_mean is None or running_var is None:
        return
    mean, var = mean_and_variance(moments, correction=1)
    has_values = moments[0] > 1
    step: float | Tensor = momentum or 0.0
    if batches is not None:
        batches.add_(has_values)
        if momentum is None:
            step = 1 / batches.double()
    usable = has_values & mean.isfinite() & var.isfinite()
    for running, value in ((running_mean, mean), (running_var, var)):
        running.copy_(torch.where(usable, (1 - step) * running.double() + step * value, running))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _sum(values: Tensor) -> Tensor:
    return values.sum(_other_dims(values)).double()


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.to(wide(x.dtype)).view(-1, *[1] * (x.dim() - 2))


def _like(x: Tensor, values: Tensor) -> Tensor:
    is_alike = values.dtype == x.dtype and values.stride() == x.stride()
    return values if is_alike else torch.empty_like(x).copy_(values)


def _centered(x: Tensor, mask: Tensor | None, moments: Tensor) -> Tensor:
    """x - mean, in two steps so that a mean far above the deviation costs no accuracy."""
    mean = split_row(moments)[1]
    center = mean.detach().to(wide(x.dtype))
    centered = (x - _along_channels(center, x)).sub_(_along_channels(mean - center, x))
    return without_padding(centered, mask)


def inverse_deviation(moments: Tensor, eps: float) -> Tensor:
    return (mean_and_variance(moments)[1] + eps).rsqrt()


def scale_of(moments: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    scale = inverse_deviation(moments, eps)
    return scale if weight is None else scale * weight


def _affine(
    centered: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    z = centered * _along_channels(scale_of(moments, weight, eps), centered)
    return z if bias is None else z + _along_channels(bias, centered)


@torch.no_grad()
def undo_writes(x: Tensor, mask: Any, moments: Tensor, change: Tensor, eps: float) -> Tensor:
    """What `change`, which is `applied` less today's values, adds to the activation's input."""
    return _affine(_centered(x, mask, moments), moments, change[0], change[1], eps)


def _backward(
    dy: Tensor,
    centered: Tensor,
    gate: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> tuple[Tensor, Tensor | None]:
    """Through the activation: (g, the gradient of its parameter)."""
    dy, curve, slopes = dy.to(centered.dtype), CURVES[activation.curve], activation.slopes
    if activation.is_identity():
        return dy, None
    if gate is not None and curve.gradient_from_output:
        return curve.backward(dy, gate, activation), None
    z = _affine(centered, moments, weight, bias, eps)
    z = z if gate is None else z + gate
    dslopes = None if slopes is None else _sum(dy * z.clamp(max=0)).to(slopes.dtype)
    return curve.backward(dy, z, activation), dslopes
