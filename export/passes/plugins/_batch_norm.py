"""Swaps batch norms, with the residual and activation after them, for the plugin, and back."""

import onnx_ir as ir

from trt_plugins._batch_norm import IDENTITY, LEAKY_RELU, RELU, SILU, BatchNorm

from ...graph._marks import FOLDED_KEY, MODULE_KEY, layer_name
from ...graph._nodes import (
    attribute,
    node_like,
    op_type,
    readers,
    remove,
    required_input,
    sole_reader,
)
from ._nodes import DOMAIN, FLOATS, is_plugin, plugin_node, settings_of

# The name that the plain batch norm's result had, so that its mark holds again on the way back.
_NORMALISED_KEY = "trainops.normalised"


def insert_batch_norm_plugins(model: ir.Model) -> list[str]:
    """Replaces each batch norm that uses running statistics. Returns the layers' names."""
    return [
        _insert(model, node)
        for node in list(model.graph.all_nodes())
        if op_type(node) == "BatchNormalization"
        and not attribute(node, "training_mode")
        and len(node.outputs) == 1
        and required_input(node).dtype in FLOATS
    ]


def replace_plugins(model: ir.Model) -> bool:
    """Writes each batch-norm plugin in standard operators. Returns whether there was any."""
    plugins = [node for node in model.graph.all_nodes() if is_plugin(node, BatchNorm)]
    for node in plugins:
        _expand(node)
    if not any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(DOMAIN, None)
    return bool(plugins)


def _insert(model: ir.Model, norm: ir.Node) -> str:
    x, layer = required_input(norm), layer_name(norm)
    statistics = [_fp32_input(norm, index) for index in range(1, 5)]
    add, residual = _residual(norm.outputs[0])
    activation_nodes, activation = _activation([norm, *add][-1].outputs[0])
    settings = BatchNorm(attribute(norm, "epsilon", 1e-5), activation)
    if activation == LEAKY_RELU:
        settings.slope = attribute(activation_nodes[0], "alpha", 0.01)

    old = [norm, *add, *activation_nodes]
    result = old[-1].outputs[0]
    output = ir.val(result.name, x.dtype, result.shape)
    node = plugin_node(model, settings, [x, *statistics, *residual], [output], norm.name)
    node.metadata_props[MODULE_KEY] = layer
    if len(old) > 1:
        node.metadata_props[FOLDED_KEY] = layer
        node.metadata_props[_NORMALISED_KEY] = norm.outputs[0].name or ""
    old[-1].append(node)
    result.replace_all_uses_with(output, replace_graph_outputs=True)
    for gone in reversed(old):
        gone.outputs[0].replace_all_uses_with(x)  # Only readers of its shape are left.
        remove(gone)
    return layer


def _fp32_input(reader: ir.Node, index: int) -> ir.Value:
    value = required_input(reader, index)
    if value.dtype == ir.DataType.FLOAT:
        return value
    cast = node_like(value, "Cast", [value], {"to": ir.DataType.FLOAT}, ir.DataType.FLOAT)
    cast.name = cast.outputs[0].name = f"{reader.outputs[0].name}.{index}.fp32"
    reader.prepend(cast)
    return cast.outputs[0]


def _residual(y: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
    """The Add after y and its other operand, if that surely has y's shape. Or two empty lists."""
    add = sole_reader(y)
    if add is None or op_type(add) != "Add" or y.shape is None or y.shape.has_unknown_dim():
        return [], []
    other = required_input(add, 1 if add.inputs[0] is y else 0)
    return ([add], [other]) if other.shape == y.shape else ([], [])


def _activation(y: ir.Value) -> tuple[list[ir.Node], int]:
    reader = sole_reader(y)
    if reader is not None and op_type(reader) in ("Relu", "LeakyRelu"):
        return [reader], RELU if reader.op_type == "Relu" else LEAKY_RELU
    match sorted((node for node, _ in readers(y)), key=op_type):
        case [product, gate] if (
            (op_type(product), op_type(gate)) == ("Mul", "Sigmoid")
            and sole_reader(gate.outputs[0]) is product
            and product.graph is y.graph
            and not y.is_graph_output()
        ):
            return [gate, product], SILU
    return [], IDENTITY


def _expand(plugin: ir.Node) -> None:
    """In fp32, like the plugin. ONNX Runtime has no kernel for fp16 data beside fp32 statistics."""
    settings, result = settings_of(plugin, BatchNorm), plugin.outputs[0]

    def then(op: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        node = node_like(result, op, inputs, attributes, ir.DataType.FLOAT)
        node.metadata_props[MODULE_KEY] = layer_name(plugin)
        plugin.prepend(node)
        return node.outputs[0]

    inputs = [_fp32_input(plugin, index) for index in range(len(plugin.inputs))]
    y = then("BatchNormalization", *inputs[:5], epsilon=settings.epsilon)
    y.name = plugin.metadata_props.get(_NORMALISED_KEY, y.name)
    if inputs[5:]:
        y = then("Add", y, inputs[5])
    if settings.activation == RELU:
        y = then("Relu", y)
    elif settings.activation == LEAKY_RELU:
        y = then("LeakyRelu", y, alpha=settings.slope)
    elif settings.activation == SILU:
        y = then("Mul", y, then("Sigmoid", y))
    if (dtype := required_input(plugin).dtype) not in (None, ir.DataType.FLOAT):
        y = then("Cast", y, to=dtype)
        y.type = result.type
    y.name = result.name
    result.replace_all_uses_with(y, replace_graph_outputs=True)
    remove(plugin)
