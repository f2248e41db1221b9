"""What a fused graph calls. Sizes, layouts and the group decide here how much the kernels take.

Whatever they take, a rank makes the exchanges of the unfused model, in the same order among DDP's.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import _extension
from ...runtime._convolutions import convolve
from ..paths._call import Call
from ..paths._choice import collect_statistics, has_all_kernels, normalise
from ..paths._exchange import handle_for
from ..paths._native import native_op
from ..paths._nodes import Statistics, make_output
from ..paths._passes import stages_for
from ..paths._sites import note_outcome
from ..spatial import _operand
from ..spatial._operand import has_kernels, pitch_of
from ..stages._activations import CURVES, IDENTITY, LINEAR, Activation, activate
from ..stages._checks import is_untraced
from ..stages._pool import max_pool
from . import _folding


def fused(call: Call) -> Tensor:
    """Its residual may be what `begin` gave for another layer."""
    call = _with_source(call)
    other: Any = call.residual
    if type(other) is Statistics:
        if call.batch_statistics and call.activation.curve == LINEAR and has_all_kernels(call):
            if _can_be_added(other.call) and _can_add(other.moments, call):
                return normalise(call)
            if _can_be_added(call) and _can_add(call.x, other.call, call.weight, call.bias):
                return _added_to(other, call)
        call = call._replace(residual=make_output(other, other.call))
    return _with_sequel(call, normalise)


def begin(call: Call) -> Statistics | Tensor:
    """For a layer whose residual is computed after it. Only the C++ nodes can wait for that."""
    call = _with_source(call)
    if (statistics := collect_statistics(call)) is None:
        return normalise(call)
    note_outcome(call)
    return statistics


def finish(call: Call, begun: Statistics | Tensor) -> Tensor:
    """`call` is that of `begin`, with its residual and activation."""
    after = IDENTITY if call.activation.comes_first else call.activation
    if isinstance(begun, Tensor):
        assert call.residual is not None
        note_outcome(_without(call, "add" if after.is_identity() else f"add+{after}"))
        return activate(begun + call.residual, after)

    def run(whole: Call) -> Tensor:
        note_outcome(whole)
        return make_output(begun, whole)

    activation = begun.call.activation if after.is_identity() else after
    return _with_sequel(begun.call._replace(residual=call.residual, activation=activation), run)


def defer(call: Call, readers: str) -> tuple[Tensor, Tensor | None]:
    """The first two fields of an `Operand`."""
    call = _with_source(call)
    x, has_statistics = call.x, call.batch_statistics or call.running.mean is not None
    is_large = call.convolution is None and has_kernels(x) and x.nbytes >= _operand.LARGE_BYTES
    if not (is_large and pitch_of(x) == x.shape[1] and has_statistics) or handle_for(call) is None:
        return _with_sequel(call, normalise), None
    affine = x.new_empty(3, x.shape[1], dtype=torch.float32)
    outcome = call.outcome._replace(readers=readers)
    return normalise(call._replace(affine=affine, outcome=outcome)), affine


def extend_moments(x: Tensor, earlier: Tensor | None) -> Tensor | None:
    """This rank's, where `earlier` has those of its first channels. That takes four launches."""
    if not has_kernels(x) or x.nbytes < 2 * _operand.LARGE_BYTES:
        return None
    known = 0 if earlier is None else earlier.shape[1] // 2
    row = stages_for(x).collect_moments(x.detach()[:, known:], None)[None]
    if earlier is None:
        return row
    (means, m2), (new_means, new_m2) = earlier[:, 1:].chunk(2, 1), row[:, 1:].chunk(2, 1)
    return torch.cat([row[:, :1], means, new_means, m2, new_m2], 1)


def _added_to(host: Statistics, call: Call) -> Tensor:
    """A folded layer cannot be added inside another's kernel, so it takes the other."""
    own = begin(call._replace(residual=None, activation=IDENTITY))
    return make_output(host, host.call._replace(residual=own, activation=call.activation))  # type: ignore[arg-type]


def _can_be_added(call: Call) -> bool:
    return call.convolution is None and not call.activation.comes_first


def _can_add(other: Any, host: Call, *more: Any) -> bool:
    return not host.activation.comes_first and _passes_gradients(host, other, *more)


def _passes_gradients(call: Call, *others: Tensor | None) -> bool:
    """Theirs would make a layer exchange that has no gradient of its own to compute."""
    return call.x.requires_grad or _need_gradients(call.inputs()[:5]) or not _need_gradients(others)


def _need_gradients(tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _with_source(call: Call) -> Call:
    """Lets torch run what comes before the layer, unless the kernels take it."""
    x, convolution = call.x, call.convolution
    if convolution is None:
        if call.activation.comes_first and not has_all_kernels(call):
            x = activate(x, call.activation)
            return _without(call, str(call.activation), x=x, activation=IDENTITY)
        return call
    weight, bias, stride, dtype, _ = convolution
    if not _folds(call, weight, stride, dtype):
        x = convolve(x, weight, bias, stride)
        return _without(call, "conv", x=x, convolution=None)
    if stride > 1:
        x = _folding.subsample(x, stride)
    return call._replace(x=x if x.dtype == dtype else x.to(dtype))


def _folds(call: Call, weight: Tensor, stride: int, dtype: Any) -> bool:
    x, (outputs, inputs) = call.x, weight.shape[:2]
    is_forced = call.fusion == _folding.ALWAYS_FOLDED
    if not (call.batch_statistics and x.numel()):
        return False
    if not x.is_cuda:  # the plain stages are right, and slower than torch's convolution
        return is_forced
    is_wanted = is_forced or _folding.wins(_folding.count_rows(x, stride), inputs, outputs)
    return is_wanted and _folding.kernels_take(x, dtype, outputs) and has_all_kernels(call)


def _with_sequel(call: Call, run: Callable[[Call], Tensor]) -> Tensor:
    """Lets torch run what comes after the layer, from the end, until the kernels take the rest."""
    pool, activation, residual = call.pool, call.activation, call.residual
    if pool is not None and not (
        call.convolution is None and has_all_kernels(call) and pool.fits_kernels(call.x)
    ):
        return max_pool(_with_sequel(_without(call, "max_pool", pool=None), run), pool)
    takes_residual = residual is None or _takes(call, residual)
    comes_after = not (activation.comes_first or activation.is_identity())
    if comes_after and not (takes_residual and _takes_activation(call)):
        bare = _without(call, str(activation), activation=IDENTITY)
        return activate(_with_sequel(bare, run), activation)
    if residual is None or takes_residual:
        return run(call)
    return run(_without(call, "add", residual=None)) + residual


def _takes_activation(call: Call) -> bool:
    activation: Activation = call.activation
    if call.convolution is not None and activation.curve != LINEAR:
        return call.residual is None and not CURVES[activation.curve].has_parameter
    return activation.slopes is None or _takes(call, activation.slopes)


def _takes(call: Call, tensor: Tensor) -> bool:
    if (call.group is None and not call.x.is_cuda) or not tensor.requires_grad:
        return True
    # A leaf's gradient may fill a bucket of DDP's, which unfused ranks send before the exchange.
    # The C++ nodes let it out in time.
    is_late = tensor.is_leaf and call.group is not None and is_untraced(call.x)
    return _passes_gradients(call, tensor) and not (is_late and not has_all_kernels(call))


def _without(call: Call, part: str, **changes: Any) -> Call:
    apart = call.outcome.apart
    outcome = call.outcome._replace(apart=f"{apart}+{part}" if apart else part)
    return call._replace(outcome=outcome, **changes)


def squeeze(x: Tensor, is_pool: bool) -> Tensor:
    """The mean of each plane."""
    if _may_fit(x) and (mean := native_op("squeeze")(x)) is not None:
        return mean
    return F.adaptive_avg_pool2d(x, 1) if is_pool else x.mean((2, 3), keepdim=True)


def excite(x: Tensor, scale: Tensor, mean: Tensor, is_x_first: bool) -> Tensor:
    if _may_fit(x) and (y := native_op("excite")(x, scale, mean)) is not None:
        return y
    return x * scale if is_x_first else scale * x


def _may_fit(x: Tensor) -> bool:
    is_packed = x.is_contiguous(memory_format=torch.channels_last)
    return x.is_cuda and is_packed and _extension.available("batchnorm")
