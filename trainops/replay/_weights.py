"""Takes the work on convolutions' weights off a recording's main path.

One launch casts all weights for autocast, beside the first convolution. A weight's gradient is
needed only at the end of backward, so it runs aside too. Both fill the GPU while small kernels or
an exchange leave it idle.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..batchnorm.stages._fold import Convolution
from ..runtime import _torch_private as private
from ..runtime._convolutions import CONVOLUTIONS
from ._lanes import Lane

_MOST_BYTES_ASIDE = 32 << 20  # larger ones fill the GPU, and would only be kept longer


def weights_among(inputs: Sequence[fx.Node]) -> frozenset[int]:
    """Those that one convolution alone uses, so that nothing else touches their gradient."""

    def is_weight(node: fx.Node, user: fx.Node) -> bool:
        place = 0 if user.target is Convolution else 1 if user.target in CONVOLUTIONS else None
        return [i for i, x in enumerate(user.args) if x is node] == [place]

    alone = {i: [*node.users] for i, node in enumerate(inputs) if len(node.users) == 1}
    return frozenset(i for i, (user,) in alone.items() if is_weight(inputs[i], user))


class Weights:
    """Runs the convolutions of one recording. It also takes the `digests` of `guarded`."""

    def __init__(self, lane: Lane, weights: Sequence[Tensor], guarded: Sequence[Tensor]) -> None:
        self._lane, self._known = lane, {id(weight): weight.detach() for weight in weights}
        floats = [weight for weight in weights if weight.dtype == torch.float32]
        dtype = _autocast_dtype(floats[0]) if floats else None
        values = [weight.detach() for weight in floats if dtype is not None]
        casts = [torch.empty_like(weight, dtype=dtype) for weight in values]
        self._known |= zip(map(id, floats), casts, strict=False)
        self._first = id(floats[0]) if casts else None
        private.foreach_copy_(casts[:1], values[:1])
        self.digests: Tensor | None = None
        if guarded or values[1:]:
            with lane.aside(*guarded, *casts):
                private.foreach_copy_(casts[1:], values[1:])
                self.digests = lane.digests(guarded) if guarded else None

    def __call__(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        defaults: tuple[Any, ...] = None, 1, 0, 1, 1
        x, weight, bias, *sizes, groups = args + defaults[len(args) - 2 :]
        values, dtype = self._known.pop(id(weight), None), _autocast_dtype(weight) or weight.dtype
        tensors = [each for each in (x, weight, bias) if each is not None]
        is_plain = values is not None and values.dtype == dtype and dtype.is_floating_point
        is_plain &= all((_autocast_dtype(each) or each.dtype) == dtype for each in tensors)
        if not is_plain or x.dim() != weight.dim() or isinstance(sizes[1], str):
            return function(*args)
        if id(weight) != self._first:
            self._lane.rejoin()
        sides = x.dim() - 2
        sizes = [[size] * sides if isinstance(size, int) else list(size) for size in sizes]
        options = *sizes, False, [0] * sides, groups
        bias = None if bias is None else bias.to(dtype)
        return _Convolve.apply(x.to(dtype), weight, bias, values, options, self._lane)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    is_cast = x.is_floating_point() and x.dtype != torch.float64
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if is_cast and torch.is_autocast_enabled(kind) else None


class _Convolve(torch.autograd.Function):
    """`values` are those of the weight, in the dtype of x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, values: Tensor, options: Any, lane: Lane
    ) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.options, ctx.lane, ctx.dtype = options, lane, weight.dtype
        return torch.convolution(x, values, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), needs = ctx.saved_tensors, ctx.needs_input_grad

        def gradients(*mask: bool) -> Any:
            arguments = dy, x, values, values.shape[:1], *ctx.options, mask
            return torch.ops.aten.convolution_backward(*arguments) if any(mask) else (None,) * 3

        if not needs[1] or max(x.nbytes, dy.nbytes) > _MOST_BYTES_ASIDE:
            dx, dweight, dbias = gradients(*needs[:3])
        else:
            if dy.dim() == 4 and x.stride(1) == 1:  # or each of the two would copy a slice
                dy = dy.contiguous(memory_format=torch.channels_last)
            # Memory that the main path has freed serves no other stream.
            dweight = torch.empty_like(values, dtype=ctx.dtype)
            with ctx.lane.aside(dy, x, values):
                dweight.copy_(gradients(False, True, False)[1])
            dx, _, dbias = gradients(needs[0], False, needs[2])
        found = zip((dx, dweight, dbias), needs, strict=False)
        return *(each if is_needed else None for each, is_needed in found), None, None, None
