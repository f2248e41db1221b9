"""One rank's two passes over its classes. Under torch.compile each is one op, so that the
compiler can neither unroll the chunks nor keep what should be recomputed.

`columns` are (k, rows): the row of the weight that each label stands for, out of range if none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..loss import _stages
from ..runtime._dtypes import wide
from ._chunks import ALIGNMENT, Block, Projection, multiply
from ._unit_rows import unit_rows_backward

# A compiled backward may not overwrite the logits, so it works through this share at a time.
_PIECES = 8
_SMALLEST_PIECE_BYTES = 64 << 20


def collect_statistics(
    projection: Projection,
    chunks: list[slice],
    columns: Sequence[Tensor],
    class_weight: Tensor | None,
    smoothing: bool,
    into: Tensor | None = None,
) -> tuple[Tensor, Block]:
    """The (k * rows, 6) statistics, and the first chunk, on which it ends."""
    found: list[Any] = [None] * len(columns)
    for chunk in reversed(chunks):
        block = None  # frees the last chunk before the next is made
        block = projection.logits(chunk, None if into is None else into[:, chunk])
        for j, each in enumerate(columns):
            found[j] = _stages.row_statistics(
                block.logits, each, chunk.start, None, class_weight, smoothing, found[j]
            )
    assert block is not None
    return found[0] if len(found) == 1 else torch.cat(found), block


def compute_gradients(
    projection: Projection,
    chunks: list[slice],
    block_of: Callable[[slice], Block],
    in_place: bool,
    columns: Sequence[Tensor],
    class_weight: Tensor | None,
    terms: Tensor,
    cells: Tensor | None,  # with several labels a row
    upstream: Tensor,
    divisor: Tensor,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those that are needed, of the joined features, the weight and the bias."""
    joined, weight, cap = projection.features, projection.weight, projection.soft_cap
    d_joined, d_weight, d_bias = room_for_gradients(joined, weight, projection.bias, needs)
    target = columns[0] if cells is None else torch.full_like(columns[0], -1)
    for chunk in chunks:
        logits, factors, winners, filtered = block_of(chunk)
        gradient = logits if in_place and cap is None else logits.new_empty(logits.shape)
        _stages.logit_gradient(
            gradient, logits, target, chunk.start, class_weight, terms, upstream, divisor
        )
        if cells is not None:
            labels = torch.stack(list(columns))
            _stages.write_cells(gradient, labels, chunk.start, cells * (upstream / divisor))
        if filtered is not None:
            gradient.masked_fill_(filtered, 0)
        if cap is not None:
            tanh = logits.div_(cap) if in_place else logits / cap
            torch.ops.aten.tanh_backward.grad_input(gradient, tanh, grad_input=gradient)
            del tanh
        if winners is not None:
            spread = gradient.new_zeros((*gradient.shape, projection.sub_centres))
            gradient = spread.scatter_(2, winners[..., None], gradient[..., None]).flatten(1)
            del spread
        if d_joined is not None:
            multiply(gradient, factors, d_joined, add=chunk.start > 0)
        if d_weight is not None:
            d_centres = projection.centres(d_weight[chunk])
            multiply(gradient.T, joined, d_centres)
            if projection.normalise:
                unit_rows_backward(d_centres, projection.centres(weight[chunk]))
        if d_bias is not None:
            d_bias[chunk] = gradient.sum(0, dtype=wide(joined.dtype))
        del logits, factors, winners, filtered, gradient
    return [each for each in (d_joined, d_weight, d_bias) if each is not None]


def room_for_gradients(
    joined: Tensor, weight: Tensor, bias: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    return (
        joined.new_empty(joined.shape, dtype=wide(joined.dtype)) if needs[0] else None,
        weight.new_empty(weight.shape) if needs[1] else None,
        bias.new_empty(bias.shape) if needs[2] and bias is not None else None,
    )


def _room_for_logits(
    joined: Tensor,
    weight: Tensor,
    sub_centres: int,
    ceiling: float | None,
    workspace_bytes: int | None,
) -> Tensor:
    """All of them, in aligned rows, or none."""
    keeps = workspace_bytes is None and sub_centres == 1 and ceiling is None
    width = (weight.shape[0] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    return joined.new_empty((joined.shape[0], width if keeps else 0))


@_stages.operator()
def head_statistics(
    joined: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalise: bool,
    sub_centres: int,
    soft_cap: float | None,
    ceiling: float | None,
    workspace_bytes: int | None,
    columns: list[Tensor],
    class_weight: Tensor | None,
    smoothing: bool,
) -> tuple[Tensor, Tensor]:
    """The statistics, and the logits that are kept for backward."""
    projection = Projection(
        joined, weight, bias, normalise, sub_centres, soft_cap, ceiling, columns
    )
    kept = _room_for_logits(joined, weight, sub_centres, ceiling, workspace_bytes)
    chunks, into = projection.chunks(workspace_bytes), kept if kept.shape[1] else None
    return collect_statistics(projection, chunks, columns, class_weight, smoothing, into)[0], kept


@_stages.operator()
def head_gradients(
    joined: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalise: bool,
    sub_centres: int,
    soft_cap: float | None,
    ceiling: float | None,
    workspace_bytes: int | None,
    kept: Tensor,
    columns: list[Tensor],
    class_weight: Tensor | None,
    terms: Tensor,
    cells: Tensor | None,
    upstream: Tensor,
    divisor: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    """The gradients that are needed."""
    projection = Projection(
        joined, weight, bias, normalise, sub_centres, soft_cap, ceiling, columns
    )
    if recomputes := not kept.shape[1]:
        chunks = projection.chunks(workspace_bytes)
    else:
        chunks = projection.chunks(max(kept.nbytes // _PIECES, _SMALLEST_PIECE_BYTES))

    def block_of(chunk: slice) -> Block:
        if recomputes:
            return projection.logits(chunk)
        return Block(kept[:, chunk], projection.factors(chunk), None)

    rest = columns, class_weight, terms, cells, upstream, divisor, needs
    return compute_gradients(projection, chunks, block_of, recomputes, *rest)


@torch.library.register_fake("_trainops_cross_entropy::head_statistics")
def _(joined: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, sub_centres, _, ceiling, workspace_bytes, columns, _, _ = arguments
    statistics = joined.new_empty((len(columns) * joined.shape[0], 6), dtype=wide(joined.dtype))
    return statistics, _room_for_logits(joined, weight, sub_centres, ceiling, workspace_bytes)


@torch.library.register_fake("_trainops_cross_entropy::head_gradients")
def _(joined: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> list[Tensor]:
    return [
        each for each in room_for_gradients(joined, weight, bias, arguments[-1]) if each is not None
    ]
