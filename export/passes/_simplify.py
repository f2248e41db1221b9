"""Constant folding and tidying that never touches a batch norm."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from ..graph._marks import MODULE_KEY, STORED_KEY
from ..graph._nodes import attribute, op_type, remove

# onnxscript's own list also folds batch norms, and takes an added 1e-9 for zero.
_RULES = [
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.fuse_pad_into_conv_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
]
_OPSET_OF_RULES = 18
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_UNTOUCHED = "trainops.untouched"  # a domain that no rewrite matches


@contextmanager
def sparing_unknown_nodes(model: ir.Model) -> Iterator[None]:
    """Hides from all rewrites the nodes whose attributes or opset those would get wrong.

    A weight that is stored as codes is hidden too, or it would be folded back into floats.
    """
    passes.InlinePass()(model)
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        is_stored = STORED_KEY in node.metadata_props
        if node.domain == "" and (is_stored or _is_unknown_to_rewrites(node, opset)):
            node.domain = _UNTOUCHED
    yield
    for node in model.graph.all_nodes():
        if node.domain == _UNTOUCHED:
            node.domain = ""


def _is_unknown_to_rewrites(node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    if node.attributes.keys() - onnx.defs.get_schema(node.op_type, opset).attributes.keys():
        return True
    if node.op_type in ("SplitToSequence", "ConcatFromSequence"):
        return opset < _OPSET_OF_RULES
    if node.op_type in ("Cast", "CastLike"):
        return (attribute(node, "saturate", 1), attribute(node, "round_mode", "up")) != (1, "up")
    # Before opset 7, these broadcast along an axis that an attribute names.
    return node.op_type in _NEUTRAL and "axis" in node.attributes


def simplify(model: ir.Model) -> None:
    """Leaves constants as initializers, and shapes wherever they can be inferred."""
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 4)  # before 4, initializers had to be inputs
    passes.RemoveUnusedNodesPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=sys.maxsize)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _remove_neutral_arithmetic(model)
    tidy(model)


def tidy(model: ir.Model) -> None:
    if model.opset_imports.get("", 0) >= _OPSET_OF_RULES:
        passes.RemoveUnusedNodesPass()(model)
        rewriter.RewritePass(_RULES)(model)
        optimizer.fold_constants(model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def finish(model: ir.Model) -> None:
    """Stores equal weights and computations once. Before folding, that would make them shared."""
    name_nodes(model)
    passes.DeduplicateHashedInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def name_nodes(model: ir.Model) -> None:
    """Those that are in use. Runtimes name nodes in errors and profiles."""
    passes.RemoveUnusedNodesPass()(model)
    for node in model.graph.all_nodes():
        if MODULE_KEY in node.metadata_props:
            node.name = f"{node.metadata_props[MODULE_KEY]}/{node.op_type}"
    passes.NameFixPass()(model)


def _remove_neutral_arithmetic(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if op_type(node) not in _NEUTRAL or node.outputs[0].is_graph_output():
            continue
        orders = (
            [node.inputs, node.inputs[::-1]] if node.op_type in ("Add", "Mul") else [node.inputs]
        )
        for value, operand in orders:
            scalar = operand.const_value if operand else None
            if value is None or scalar is None or scalar.shape != ():
                continue
            if scalar.numpy() == _NEUTRAL[node.op_type]:
                node.outputs[0].replace_all_uses_with(value)
                remove(node)
                break
