"""Batch norm without a module. Nothing is kept between calls, so shapes may change freely."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..runtime import _groups
from ..runtime._dtypes import wide
from .paths import _ops
from .paths._call import Call, Running
from .paths._choice import normalise
from .stages._activations import parse_activation
from .stages._arithmetic import join_row, mean_and_variance, update_running
from .stages._checks import check_input


def batch_norm_forward_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    sync: bool = True,
    process_group: ProcessGroup | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    fix_gamma: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises with the statistics of all ranks, and updates the running ones in place.

    Returns:
        y, and the mean and biased variance that `batch_norm_backward` needs. Those are float32,
        or float64 for a float64 x.
    """
    _check(x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if (running_mean is None) != (running_var is None):
        raise ValueError("pass both running_mean and running_var, or neither.")
    if momentum is None:
        raise ValueError("momentum must be a number. For a cumulative average pass 1 / step.")
    call = _call(x, weight, bias, eps, activation, negative_slope, fix_gamma)
    (y,), moments = _ops.run_together([call._replace(group=_group_name(sync, process_group))], [])
    with torch.no_grad():
        update_running(moments, running_mean, running_var, None, momentum)
    mean, var = mean_and_variance(moments)
    return y, mean.to(wide(x.dtype)), var.to(wide(x.dtype))


def batch_norm_forward_inference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = 0.01,
    fix_gamma: bool = False,
) -> Tensor:
    """Normalises with the given statistics. There is no exchange."""
    if running_mean is None or running_var is None:
        raise ValueError("inference needs running_mean and running_var.")
    _check(x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    call = _call(x, weight, bias, eps, activation, negative_slope, fix_gamma)
    running = Running(running_mean.contiguous(), running_var.contiguous())
    return normalise(call._replace(batch_statistics=False, running=running))


@torch.no_grad()
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    var: Tensor,
    *,
    eps: float = 1e-5,
    sync: bool = True,
    process_group: ProcessGroup | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    bias: Tensor | None = None,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """(dx, dweight, dbias) for a forward with the same options. The last two are this rank's share.

    Args:
        mean, var: What `batch_norm_forward_training` returned.
        bias: Needed with an activation, whose input is recomputed. Pass zeros if there was none.
        use_global_stats: The forward was `batch_norm_forward_inference`, with `mean` and `var`.
    """
    _check(x, weight=weight, bias=bias, mean=mean, var=var)
    if dy.shape != x.shape:
        raise ValueError(f"dy has shape {tuple(dy.shape)}, but x has {tuple(x.shape)}.")
    if activation is not None and bias is None:
        raise ValueError("with an activation, pass the forward's bias (zeros if it had none).")
    like = mean if weight is None else weight
    scale = torch.ones_like(like) if weight is None or fix_gamma else weight
    shift = torch.zeros_like(like) if bias is None else bias
    call = _call(x, scale, shift, eps, activation, negative_slope, False)._replace(
        batch_statistics=not use_global_stats,
        group=_group_name(sync and not use_global_stats, process_group),
    )
    found = _ops.backward(dy, join_row(1, mean, var), [], call)
    return found.x, found.weight.zero_() if fix_gamma else found.weight, found.bias


def _call(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
    negative_slope: float,
    fix_gamma: bool,
) -> Call:
    return Call(
        x,
        None if weight is None or fix_gamma else weight.contiguous(),
        None if bias is None else bias.contiguous(),
        eps,
        parse_activation(activation, negative_slope),
    )


def _group_name(sync: bool, process_group: ProcessGroup | None) -> str | None:
    group = _groups.resolve(process_group) if sync else None
    return None if group is None else group.group_name


def _check(x: Tensor, **vectors: Tensor | None) -> None:
    if x.dim() < 2:
        raise ValueError(f"x must have shape (batch, channels, ...), not {tuple(x.shape)}.")
    check_input(x, x.shape[1])
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != x.shape[1:2] or vector.device != x.device):
            raise ValueError(
                f"{name} must have shape ({x.shape[1]},) and be on {x.device}, like the channels "
                f"of x. It has shape {tuple(vector.shape)} and is on {vector.device}."
            )
