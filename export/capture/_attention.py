"""Attention gives zeros for a row that its mask hides wholly. The stock translation does not."""

from collections.abc import Callable
from typing import Any, Optional

import onnx_ir as ir
import torch


def translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    from onnxscript import opset18
    from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
    from onnxscript.onnx_types import TensorType

    op: Any = opset18

    def attention(
        query: TensorType,
        key: TensorType,
        value: TensorType,
        attn_mask: Optional[TensorType] = None,  # noqa: UP045 (the exporter reads these types)
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: Optional[float] = None,  # noqa: UP045
        enable_gqa: bool = False,
    ) -> TensorType:
        stock: Any = aten_scaled_dot_product_attention
        result = stock(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        seen: Any = attn_mask
        if seen is None:
            return result
        if seen.dtype != ir.DataType.BOOL:
            seen = op.Greater(seen, op.CastLike(op.Constant(value_float=float("-inf")), seen))
        last = op.Constant(value_ints=[-1])
        sees_any = op.ReduceMax(op.Cast(seen, to=ir.DataType.INT32), last)
        zero = op.CastLike(op.Constant(value_float=0.0), result)
        return op.Where(op.Cast(sees_any, to=ir.DataType.BOOL), result, zero)

    return {torch.ops.aten.scaled_dot_product_attention.default: attention}
