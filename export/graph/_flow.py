"""Which values of a graph depend on which."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from ._nodes import SHAPE_READERS, op_type

_SELECTIONS = ("NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress")


def after_selection(model: ir.Model) -> set[str]:
    """The values whose rows were picked or sorted by the data, as a detector's are."""
    data = on_data(model)

    def selects(node: ir.Node) -> bool:
        return node.outputs[0] in data and any(op_type(n) in _SELECTIONS for n in _within(node))

    return {value.name or "" for value in _downstream(model, set(), selects, ())}


def on_data(model: ir.Model) -> set[ir.Value]:
    """The values that depend on the content of an input, and not only on its shape."""
    inputs = {value for value in model.graph.inputs if not value.is_initializer()}
    return _downstream(model, inputs, lambda node: False, SHAPE_READERS)


def _downstream(
    model: ir.Model, found: set[ir.Value], starts: Callable[[ir.Node], bool], stops: tuple[str, ...]
) -> set[ir.Value]:
    for node in model.graph:
        reads = any(value in found for inner in _within(node) for value in inner.inputs)
        if starts(node) or (reads and op_type(node) not in stops):
            found.update(node.outputs)
    return found


def _within(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()
