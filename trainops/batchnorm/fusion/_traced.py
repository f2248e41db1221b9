"""A layer's call as a tracer sees it: one node, whose arguments are tensors and plain values."""

from typing import Any

from torch import Tensor

from ..paths._call import Call, Running
from ..paths._choice import normalise
from ..stages._activations import parse_activation


def batch_norm(**named: Any) -> Tensor:
    return normalise(make_call(**named))


def make_call(
    *,
    x: Tensor,
    residual: Tensor | None,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
    negative_slope: float,
    batch_statistics: bool,
    running: tuple[Any, ...],
    group: str | None,
    key: Tensor | None,
    fusion: int,
) -> Call:
    """The rules call it with nodes in place of the tensors."""
    curve, buffers = parse_activation(activation, negative_slope), Running(*running)
    return Call(
        x, weight, bias, eps, curve, residual, mask, batch_statistics, buffers, group, key, fusion
    )
