"""Recognises what can be fused in the ways that models spell it.

Each function takes a call as `function(input, *options, **named)`. An option that is not a plain
number, such as a traced value, makes it unknown.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...stages import _activations as curves
from ...stages._activations import RELU, RELU6, SILU, Activation
from ...stages._pool import Pool

ADDS = {operator.add, torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__}
ADDS_IN_PLACE = {operator.iadd, Tensor.add_, Tensor.__iadd__}
# Each with its number of sides, and whether it takes the maximum.
POOLS: dict[Any, tuple[int, bool]] = {
    F.max_pool2d: (2, True),
    F.max_pool3d: (3, True),
    F.avg_pool2d: (2, False),
    F.avg_pool3d: (3, False),
}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_HARDSWISH, _MISH = Activation(curves.HARDSWISH), Activation(curves.MISH)
_GELUS = {"none": Activation(curves.GELU), "tanh": Activation(curves.GELU_TANH)}


def _leaky(slope: Any) -> Activation | None:
    is_usable = isinstance(slope, int | float) and slope >= 0
    return Activation(curves.LINEAR, float(slope)) if is_usable else None


def _elu(alpha: Any) -> Activation | None:
    return Activation(curves.ELU, float(alpha)) if isinstance(alpha, int | float) else None


def _clamp(low: Any, high: Any) -> Activation | None:
    return RELU6 if isinstance(low, int | float) and (low, high) == (0, 6) else None


def _prelu(weight: Any) -> Activation:
    return Activation(curves.PRELU, slopes=weight)


# Each has its function's parameters, and gives (activation, in place).
_FUNCTIONS: dict[Any, Callable[..., tuple[Activation | None, bool]]] = {
    F.relu: lambda inplace=False: (RELU, inplace),
    torch.relu: lambda: (RELU, False),
    Tensor.relu: lambda: (RELU, False),
    torch.relu_: lambda: (RELU, True),
    Tensor.relu_: lambda: (RELU, True),
    F.relu6: lambda inplace=False: (RELU6, inplace),
    F.hardtanh: lambda min_val=-1, max_val=1, inplace=False: (_clamp(min_val, max_val), inplace),
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: (_leaky(negative_slope), inplace),
    F.prelu: lambda weight: (_prelu(weight), False),
    F.silu: lambda inplace=False: (SILU, inplace),
    F.hardswish: lambda inplace=False: (_HARDSWISH, inplace),
    F.gelu: lambda approximate="none": (_GELUS.get(approximate), False),
    F.elu: lambda alpha=1.0, inplace=False: (_elu(alpha), inplace),
    F.mish: lambda inplace=False: (_MISH, inplace),
}


def function_of(node: fx.Node) -> Any:
    """What a node of a graph calls, in the form that `__torch_function__` would be given."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def as_activation(
    function: Any, options: Sequence[Any], named: Any
) -> tuple[Activation, bool] | None:
    """(activation, in place)."""
    if (parse := _FUNCTIONS.get(function)) is None or "out" in named or "input" in named:
        return None
    activation, in_place = parse(*options, **named)
    return None if activation is None else (activation, in_place)


def is_identity(function: Any, options: Sequence[Any], named: Any) -> bool:
    """A dropout of zero or in eval mode, which returns its input itself."""
    if function in _DROPOUTS:
        given = dict(zip(("p", "training"), options, strict=False)) | named
        return given.get("training") is False or (
            isinstance(given.get("p"), int | float) and given["p"] == 0
        )
    return False


def as_pool(function: Any, options: Sequence[Any], named: Any) -> Pool | None:
    if function is not F.max_pool2d or not options:
        return None
    names = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
    given = dict(zip(names, options, strict=False)) | named
    size, padding = _side(options[0]), _side(given.get("padding", 0))
    stride, dilation = _side(given.get("stride") or options[0]), _side(given.get("dilation", 1))
    ceil_mode = given.get("ceil_mode", False)
    if size in (2, 3) and padding in (0, 1) and (stride, dilation) == (2, 1):
        is_plain = isinstance(ceil_mode, bool) and not given.get("return_indices")
        return Pool(size, padding, int(ceil_mode)) if is_plain else None
    return None


def as_pointwise(function: Any, options: Sequence[Any], named: Any) -> tuple[Any, Any, int] | None:
    """(weight, bias, stride) of a convolution that is 1x1 if its weight is."""
    if function is not F.conv2d:
        return None
    names = "weight", "bias", "stride", "padding", "dilation", "groups"
    given = dict(zip(names, options, strict=False)) | named
    stride, padding = _side(given.get("stride", 1)), given.get("padding", 0)
    if (
        stride
        and given.get("groups", 1) == 1
        and (padding in ("valid", "same") or _side(padding) == 0)
    ):
        return given["weight"], given.get("bias"), stride
    return None


def _side(value: object) -> int | None:
    if isinstance(value, tuple | list) and len(value) in (1, 2) and value[0] == value[-1]:
        value = value[0]
    return value if isinstance(value, int) else None
