"""ONNX operators in torch, for their gradients. Each takes the node, and then its inputs."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph._nodes import attribute, op_type


def is_differentiable(node: ir.Node) -> bool:
    op = op_type(node)
    if op not in OPS or any(value.dtype != ir.DataType.FLOAT for value in node.outputs):
        return False
    return op == "Split" or len(node.outputs) == 1


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


def _padded(node: ir.Node, x: Tensor, kernel: Any, value: float) -> tuple[Tensor, list[int]]:
    """Pads what torch cannot, and returns what is left to pad on both sides."""
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    pads = list(attribute(node, "pads", [0] * 2 * rank))
    for axis in range(rank) if mode.startswith("SAME") else ():
        stride, dilation = (_each(node, name, rank)[axis] for name in ("strides", "dilations"))
        size = x.shape[2 + axis]
        total = max((-(-size // stride) - 1) * stride + (kernel[axis] - 1) * dilation + 1 - size, 0)
        pads[axis] = (total + (mode == "SAME_LOWER")) // 2
        pads[rank + axis] = total - pads[axis]
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return F.pad(x, _last_first(pads), value=value), [0] * rank


def _last_first(pads: list[int]) -> list[int]:
    rank = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]


def _each(node: ir.Node, name: str, rank: int) -> list[int]:
    return list(attribute(node, name, [1] * rank))


def _conv(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = x.ndim - 2
    strides, dilations = _each(node, "strides", rank), _each(node, "dilations", rank)
    x, pads = _padded(node, x, weight.shape[2:], 0)
    groups = attribute(node, "group", 1)
    return torch.convolution(x, weight, bias, strides, pads, dilations, False, [0] * rank, groups)


def _transposed(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = x.ndim - 2
    strides, dilations = _each(node, "strides", rank), _each(node, "dilations", rank)
    groups, none = attribute(node, "group", 1), [0] * rank
    y = torch.convolution(x, weight, None, strides, none, dilations, True, none, groups)
    pads = [-pad for pad in attribute(node, "pads", 2 * none)]
    for axis, more in enumerate(attribute(node, "output_padding", none)):
        pads[rank + axis] += more
    y = F.pad(y, _last_first(pads))
    return y if bias is None else y + bias.view(-1, *[1] * rank)


def _pool(node: ir.Node, x: Tensor) -> Tensor:
    kernel, is_max = list(attribute(node, "kernel_shape")), node.op_type == "MaxPool"
    x, pads = _padded(node, x, kernel, -math.inf if is_max else 0)
    given = x, kernel, _each(node, "strides", len(kernel)), pads
    ceil = bool(attribute(node, "ceil_mode", 0))
    if is_max:
        return getattr(F, f"max_pool{len(kernel)}d")(
            *given, _each(node, "dilations", len(kernel)), ceil
        )
    counts_pads = bool(attribute(node, "count_include_pad", 0))
    return getattr(F, f"avg_pool{len(kernel)}d")(*given, ceil, counts_pads)


def _gemm(node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = (x.T if attribute(node, flag, 0) else x for x, flag in ((a, "transA"), (b, "transB")))
    y = attribute(node, "alpha", 1) * (a @ b)
    return y if c is None else y + attribute(node, "beta", 1) * c


def _layer_norm(node: ir.Node, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = x.shape[attribute(node, "axis", -1) :]
    gain, bias = gain.expand(shape), None if bias is None else bias.expand(shape)
    return F.layer_norm(x, shape, gain, bias, attribute(node, "epsilon", 1e-5))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = list(range(x.ndim)) if axes is None else axes.tolist()
        return function(x, dim=chosen, keepdim=bool(attribute(node, "keepdims", 1)))

    return reduce


def _reshape(node: ir.Node, x: Tensor, shape: Tensor) -> Tensor:
    keeps = not attribute(node, "allowzero", 0)
    return x.reshape([x.shape[i] if keeps and not n else n for i, n in enumerate(shape.tolist())])


def _unsqueeze(node: ir.Node, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.ravel() % (x.ndim + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


def _slice(node: ir.Node, x: Tensor, starts: Tensor, ends: Tensor, *more: Tensor | None) -> Tensor:
    axes, steps = (*more, None, None)[:2]
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = (index if axes is None else int(axes[index])) % x.ndim
        chosen = range(x.shape[axis])[start : end : 1 if steps is None else int(steps[index])]
        if chosen.step == 1:
            x = x.narrow(axis, chosen.start, len(chosen))
        else:
            x = x.index_select(axis, torch.tensor(chosen, dtype=torch.int64, device=x.device))
    return x


def _split(node: ir.Node, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = attribute(node, "axis", 0)
    return x.chunk(len(node.outputs), axis) if sizes is None else x.split(sizes.tolist(), axis)


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (attribute(node, "axis", 0) % x.ndim) + (indices.long(),)]


def _pad(node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None = None) -> Tensor:
    mode, widths = attribute(node, "mode", "constant"), _last_first(pads.tolist())
    if mode == "constant":
        return F.pad(x, widths, value=0 if value is None else float(value))
    return F.pad(x, widths[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _resize(node: ir.Node, x: Tensor, _: Any, scales: Any = None, sizes: Any = None) -> Tensor:
    sizes = (torch.tensor(x.shape) * scales.cpu()).long() if sizes is None else sizes
    if (mode := attribute(node, "mode", "nearest")) == "nearest":
        return F.interpolate(x, sizes.tolist()[2:])
    mode = "bicubic" if mode == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    corners = attribute(node, "coordinate_transformation_mode") == "align_corners"
    return F.interpolate(x, sizes.tolist()[2:], mode=mode, align_corners=corners)


_AS_IN_TORCH = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Log", "Sqrt", "Reciprocal"),
    *("Erf", "Tanh", "Sin", "Cos", "Where", "MatMul"),
)
OPS: dict[str, Callable[..., Any]] = {
    **{op: _plain(getattr(torch, op.lower())) for op in _AS_IN_TORCH},
    **{op: _plain(getattr(F, op.lower())) for op in ("Relu", "HardSwish", "Mish", "Softplus")},
    "Sigmoid": _plain(torch.sigmoid),
    "Identity": _plain(lambda x: x),
    "Cast": _plain(torch.Tensor.float),
    "Max": _plain(torch.maximum),
    "Min": _plain(torch.minimum),
    "Clip": _plain(torch.clamp),
    "PRelu": _plain(lambda x, slope: torch.where(x < 0, slope * x, x)),
    "LeakyRelu": lambda n, x: F.leaky_relu(x, attribute(n, "alpha", 0.01)),
    "Elu": lambda n, x: F.elu(x, attribute(n, "alpha", 1.0)),
    "Gelu": lambda n, x: F.gelu(x, approximate=attribute(n, "approximate", "none")),
    "HardSigmoid": lambda n, x: F.hardtanh(
        x * attribute(n, "alpha", 0.2) + attribute(n, "beta", 0.5), 0, 1
    ),
    "Softmax": lambda n, x: x.softmax(attribute(n, "axis", -1)),
    "LogSoftmax": lambda n, x: x.log_softmax(attribute(n, "axis", -1)),
    "Conv": _conv,
    "ConvTranspose": _transposed,
    "Gemm": _gemm,
    "Einsum": lambda n, *inputs: torch.einsum(attribute(n, "equation"), *inputs),
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalAveragePool": _plain(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True)),
    "GlobalMaxPool": _plain(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True)),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda n, x, gain, bias: F.group_norm(
        x, len(gain), gain, bias, attribute(n, "epsilon", 1e-5)
    ),
    "BatchNormalization": lambda n, x, gain, bias, mean, variance: F.batch_norm(
        x, mean, variance, gain, bias, eps=attribute(n, "epsilon", 1e-5)
    ),
    "Reshape": _reshape,
    "Flatten": lambda n, x: x.reshape(math.prod(x.shape[: attribute(n, "axis", 1)]), -1),
    "Squeeze": _plain(
        lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist())
    ),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n, x: x.permute(*attribute(n, "perm", range(x.ndim)[::-1])),
    "Expand": _plain(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist()))),
    "Concat": lambda n, *inputs: torch.cat(inputs, attribute(n, "axis")),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
}
