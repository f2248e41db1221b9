"""Eager calls into the extension, which exchanges over NCCL and leaves C++ autograd nodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stages._activations import IDENTITY, for_channels
from . import _plain
from ._call import Call
from ._exchange import group_at
from ._native import native_op
from ._ops import OPERANDS, call_of, with_kept


class Statistics(NamedTuple):
    """Of a call whose output is yet to be made. They are exchanged and recorded.

    The autograd node of `moments` holds the exchange of backward. So the order of the exchanges
    does not depend on when the output is made.
    """

    call: Call
    moments: Tensor
    kept: Tensor | None  # by a folded layer

    def as_addend(self) -> tuple[Any, ...]:
        """For another layer's kernel, which normalises x on its way."""
        call = self.call
        return call.x, self.moments, call.weight, call.bias, call.eps


def run(call: Call, handle: int) -> Tensor:
    if call.convolution is not None or call.pool is not None:
        return make_output(collect_statistics(call, handle), call)
    settings = *call.running, call.weight, call.bias, call.eps, *call.activation
    others = *_addend(call.residual), call.own_moments, call.affine
    return native_op("sync_bn")(
        call.x, call.mask, *settings, call.batch_statistics, handle, *others
    )


def collect_statistics(call: Call, handle: int) -> Statistics:
    matrix, offset = call.convolution[:2] if call.convolution else (None, None)
    # An activation after the layer is no concern of this half.
    activation = call.activation if call.activation.comes_first else IDENTITY
    settings = *call.running, call.weight, call.bias, call.eps, *activation
    return Statistics(call, *native_op("begin")(call.x, matrix, offset, *settings, handle))


def make_output(statistics: Statistics, call: Call) -> Tensor:
    activation = for_channels(call.activation, call.x.shape[1])
    settings = call.weight, call.bias, call.eps, *activation, call.pool
    return native_op("finish")(call.x, *statistics[1:], *settings, *_addend(call.residual))


def _addend(residual: Tensor | Statistics | None) -> tuple[Any, ...]:
    is_layer = type(residual) is Statistics
    return residual.as_addend() if is_layer else (residual, None, None, None, 0.0)  # type: ignore[union-attr]


# What the nodes call from their first backward under `create_graph` on.
_library = torch.library.Library("_trainops_passes", "FRAGMENT")
_SAVED = f"Tensor? applied, Tensor? kept, {OPERANDS}"
_library.define(f"output_gradients(Tensor dy, Tensor moments, {_SAVED}) -> Tensor?[]")
_library.define(f"statistics_gradients(Tensor dmoments, int exchange, {_SAVED}) -> Tensor?[]")


def _saved_call(applied: Tensor | None, kept: Tensor | None, *operands: Any) -> Call:
    return with_kept(call_of(*operands), kept)._replace(applied=applied)


@torch.library.impl(_library, "output_gradients", "CompositeImplicitAutograd")
def _(dy: Tensor, moments: Tensor, *saved: Any) -> list[Tensor | None]:
    return _plain.output_gradients(dy, moments, _saved_call(*saved))


@torch.library.impl(_library, "statistics_gradients", "CompositeImplicitAutograd")
def _(dmoments: Tensor, exchange: int, *saved: Any) -> list[Tensor | None]:
    return _plain.statistics_gradients(dmoments, _saved_call(*saved), group_at(exchange))
