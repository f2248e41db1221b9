"""One rank's two passes over its classes, each as one op.

A row's shift must be known before its logits, so forward guesses it from a few classes. Only E
rests on the guess: the statistics are exact. Backward knows each row's peak, and repeats the
product if the guess missed a row. The GPU decides that by itself, and as a rule finds none.

With smoothing, E has one more row, of the class weights, which carries that term of the gradient
through the same products.
"""

from typing import Any

import torch
from torch import Tensor

from ...loss._mixed import label_weights
from ...loss._stages import CLASS_MASS, PEAK, SMOOTHING, TARGET_GRADIENT, operator, write_cells
from ...runtime._dtypes import wide
from .._chunks import Projection, aligned_runs, multiply
from .._passes import room_for_gradients
from .._unit_rows import unit_rows_backward
from . import _choice, _stages
from ._form import form_of
from ._stages import WINDOW, Product

_PROBED_CLASSES = 256
_HEADROOM = WINDOW / 2  # the peak of all classes is above that of the probed
_ROW_ALIGNMENT = 64  # whole cache lines


def kept_classes(projection: Projection, workspace_bytes: int | None) -> int:
    """How many classes' E to keep for backward. It overwrites them to recompute the others."""
    if workspace_bytes is None:
        return projection.weight.shape[0]
    return 0 if torch.compiler.is_compiling() else _chunks(projection, workspace_bytes)[0].stop


@operator()
def epilogue_statistics(
    joined: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalise: bool,
    workspace_bytes: int | None,
    columns: Tensor,
    class_weight: Tensor | None,
    smoothing: bool,
    keep: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The statistics, and for backward: E of `keep` classes, its shift, and the cast weights."""
    projection, stages = Projection(joined, weight, bias, normalise, 1, None), _stages_for(joined)
    statistics = joined.new_zeros((len(joined), 6), dtype=wide(joined.dtype))
    statistics[:, PEAK] = lowest = torch.finfo(statistics.dtype).min
    kept, shift = _room(joined, keep, smoothing), statistics.new_empty(0)
    if keep:
        probed = projection.logits(slice(0, _PROBED_CLASSES)).logits
        shift = probed.amax(1).to(statistics.dtype).add_(_HEADROOM).clamp_(min=lowest)
        del probed
    for chunk in _chunks(projection, workspace_bytes):
        product = None  # frees the last chunk's weights before the next are made
        product = _product(projection, chunk)
        out = (shift, kept) if chunk.stop <= keep else (None, None)
        stages.add_statistics(
            product, statistics, columns, chunk.start, class_weight, smoothing, *out
        )
    if smoothing:
        statistics[:, CLASS_MASS] = len(weight) if class_weight is None else class_weight.sum()
    assert product is not None
    keeps_factors = _keeps_factors(joined, weight, normalise, keep)
    return statistics, kept, shift, product.factors if keeps_factors else joined.new_empty(0)


@operator()
def epilogue_gradients(
    joined: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalise: bool,
    workspace_bytes: int | None,
    columns: Tensor,
    class_weight: Tensor | None,
    smoothing: bool,
    kept: list[Tensor],  # by `epilogue_statistics`; empty to recompute everything
    terms: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    """The gradients that are needed.

    The compiler is not told that this writes to `kept`. Nothing else reads it, and where it holds
    all classes, every call writes the same values to the same cells.
    """
    projection, stages = Projection(joined, weight, bias, normalise, 1, None), _stages_for(joined)
    chunks, rows = _chunks(projection, workspace_bytes), len(joined)
    if is_kept := bool(kept) and kept[0].numel() > 0:
        # `data`, or autograd would refuse a second backward.
        room, shift, factors = kept[0].data, kept[1], kept[2] if kept[2].numel() else None
    else:
        room, shift, factors = _room(joined, chunks[0].stop, smoothing), None, None
    if smoothing:  # the last row of E takes this from the label's cell as well
        mass = 1 if class_weight is None else label_weights(class_weight, columns)
        terms, spread = terms.clone(), terms[:, SMOOTHING]
        terms[:, TARGET_GRADIENT].add_(spread * mass)
    form = form_of(terms, shift, upstream, divisor)
    scale = form.scale[:, None]

    scaled = joined.new_empty((len(room), joined.shape[1]))
    torch.mul(joined, scale, out=scaled[:rows])
    sums = scale
    if smoothing:
        spread = (spread * -upstream / divisor)[:, None]
        multiply(spread.T.to(joined.dtype), joined, scaled[rows:])
        sums = torch.cat([scale, spread.sum(0, keepdim=True)])
    d_joined, d_weight, d_bias = room_for_gradients(scaled, weight, bias, needs)

    for chunk in chunks:
        width, product = chunk.stop - chunk.start, None
        is_needed = form.is_stale.any() if is_kept and not chunk.start else None
        product = _product(projection, chunk, factors)
        stages.write_exponentials(product, form.shift, form.factor, is_needed, room)
        write_cells(room[:rows, :width], columns, chunk.start, form.cell)
        if smoothing:
            room[rows, :width] = 1 if class_weight is None else class_weight[chunk]
        for run in aligned_runs(width, width):
            part, classes = room[:, run], slice(chunk.start + run.start, chunk.start + run.stop)
            if d_joined is not None:
                multiply(part, product.factors[run], d_joined, add=classes.start > 0)
            if d_weight is not None:
                multiply(part.T, scaled, d_weight[classes])
                if normalise:
                    unit_rows_backward(d_weight[classes], weight[classes])
            if d_bias is not None:
                multiply(sums.T.to(joined.dtype), part, d_bias[None, classes])
    if d_joined is not None:
        d_joined, d_last = d_joined[:rows].mul_(scale), d_joined[rows:]
        if smoothing:
            d_joined.addcmul_(spread, d_last)
    return [gradient for gradient in (d_joined, d_weight, d_bias) if gradient is not None]


def _stages_for(features: Tensor) -> Any:
    if not _choice.takes_kernels(features.device):
        return _stages
    from . import _kernels

    return _kernels


def _chunks(projection: Projection, workspace_bytes: int | None) -> list[slice]:
    classes = width = len(projection.weight)
    if workspace_bytes is not None:  # which also holds the scaled features
        width = projection.chunk_width(workspace_bytes, projection.features.nbytes)
    return [slice(start, min(start + width, classes)) for start in range(0, classes, width)]


def _product(projection: Projection, chunk: slice, factors: Tensor | None = None) -> Product:
    bias = None if projection.bias is None else projection.bias[chunk].contiguous()
    factors = projection.factors(chunk).contiguous() if factors is None else factors
    return Product(projection.features, factors, bias)


def _room(joined: Tensor, classes: int, smoothing: bool) -> Tensor:
    width = (classes + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    return joined.new_empty((joined.shape[0] + smoothing, width))


def _keeps_factors(joined: Tensor, weight: Tensor, normalise: bool, keep: int) -> bool:
    return keep == weight.shape[0] and (normalise or weight.dtype != joined.dtype)


@torch.library.register_fake("_trainops_cross_entropy::epilogue_statistics")
def _(joined: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, normalise, _, _, _, smoothing, keep = arguments
    rows, dtype = joined.shape[0], wide(joined.dtype)
    return (
        joined.new_empty((rows, 6), dtype=dtype),
        _room(joined, keep, smoothing),
        joined.new_empty(rows if keep else 0, dtype=dtype),
        joined.new_empty(weight.shape if _keeps_factors(joined, weight, normalise, keep) else 0),
    )


@torch.library.register_fake("_trainops_cross_entropy::epilogue_gradients")
def _(joined: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> list[Tensor]:
    gradients = room_for_gradients(joined, weight, bias, arguments[-1])
    return [gradient for gradient in gradients if gradient is not None]
