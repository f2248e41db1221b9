"""What a batch norm can move through or into. Constant arithmetic on its way joins it."""

from . import _concat, _conv, _dense, _layout, _pooling, _sum
from ._plan import BackwardRule, ForwardRule

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_POOLS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "MaxPool", "GlobalMaxPool", "ReduceMax")

BACKWARD: dict[str, BackwardRule] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv.backward),
    **dict.fromkeys(("Gemm", "MatMul"), _dense.backward),
    **dict.fromkeys(("Add", "Sub", "Sum"), _sum.backward),
    **dict.fromkeys(_RESHAPES, _layout.reshape_backward),
    **dict.fromkeys(_POOLS, _pooling.backward),
    "Transpose": _layout.transpose_backward,
    "Concat": _concat.backward,
}

FORWARD: dict[str, ForwardRule] = {
    "Conv": _conv.forward,
    **dict.fromkeys(("Gemm", "MatMul"), _dense.forward),
    **dict.fromkeys(_RESHAPES, _layout.reshape_forward),
    **dict.fromkeys(_POOLS, _pooling.forward),
    "Transpose": _layout.transpose_forward,
    "Concat": _concat.forward,
}
