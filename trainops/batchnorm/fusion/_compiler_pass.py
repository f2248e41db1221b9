"""Fusion under torch.compile: a pass over the traced graph, before autograd sees it.

The whole graph is known here, so nothing is put off. A fused op stays in its layer's place, which
keeps the order of the exchanges.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...runtime import _torch_private as private
from ..paths._compiled import FORWARD, Arguments
from ..stages._activations import CURVES, LINEAR, Activation, can_be_pooled
from . import _folding
from ._spellings import (
    ADDS,
    ADDS_IN_PLACE,
    as_activation,
    as_pointwise,
    as_pool,
    function_of,
    is_identity,
)


@torch.compiler.assume_constant_result
def install() -> bool:
    private.add_pre_grad_pass(fuse_graph, __file__)
    return True


def fuse_graph(graph: fx.Graph) -> None:
    for node in list(graph.find_nodes(op="call_function", target=FORWARD)):
        layer = _Layer(node)
        if layer.arguments.fusion != _folding.UNFUSED and layer.output is not None:
            layer.take_residual()
            layer.take_activation()
            if _value(layer.arguments.x).is_cuda:
                layer.take_convolution() or layer.take_pool() or layer.take_first()  # type: ignore[func-returns-value]
            node.args = tuple(layer.arguments)


class _Layer:
    def __init__(self, node: fx.Node) -> None:
        self.node, self.arguments = node, Arguments(*node.args)  # type: ignore[arg-type]
        outputs = [
            user for user in node.users if user.target is operator.getitem and user.args[1] == 0
        ]
        self.output: Any = outputs[0] if len(outputs) == 1 else None

    def take_residual(self) -> None:
        add, a = self._next(), self.arguments
        if add is None or a.residual is not None or not a.activation().is_identity():
            return
        function = function_of(add)
        if function not in ADDS | ADDS_IN_PLACE or add.kwargs or len(add.all_input_nodes) != 2:
            return
        (other,) = (node for node in add.all_input_nodes if node is not self.output)
        is_fresh = len(other.users) == 1 and [n.target for n in other.all_input_nodes] == [FORWARD]
        if function in ADDS_IN_PLACE and add.args[0] is other and not is_fresh:
            return
        theirs, own = _value(other), _value(self.output)
        alike = isinstance(theirs, Tensor) and _form(theirs) == _form(own)
        if alike and other < self.node and _is_untouched([other], self.node, add):
            self._take(add, residual=other)

    def take_activation(self) -> None:
        node = self._next()
        if (
            node is None
            or node.args[:1] != (self.output,)
            or not self.arguments.activation().is_identity()
        ):
            return
        found = as_activation(function_of(node), node.args[1:], node.kwargs)
        if found is None or not _is_untouched([], self.node, node):
            return
        activation: Any = found[0]
        if (slopes := activation.slopes) is not None:
            if not slopes < self.node:
                return
            channels = _value(self.output).shape[1]
            with self.node.graph.inserting_before(self.node):
                slopes = self.node.graph.call_method("expand", (slopes, int(channels)))
                activation = activation._replace(
                    slopes=self.node.graph.call_method("contiguous", (slopes,))
                )
        self._take(node, **activation._asdict())

    def take_pool(self) -> bool:
        node, a = self._next(), self.arguments
        pool = _as(as_pool, node)
        x = _value(a.x)
        if (
            node is None
            or pool is None
            or a.residual is not None
            or not can_be_pooled(a.activation())
        ):
            return False
        is_dense = x.dim() == 4 and (
            x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
        )
        if is_dense and pool.fits_kernels(x) and _is_untouched([], self.node, node):
            self._take(node, window=list(pool))
        return True

    def take_convolution(self) -> bool:
        a, node = self.arguments, self._source()
        found = _as(as_pointwise, node)
        if node is None or found is None or a.fusion < _folding.FOLDED_WHERE_FASTER:
            return False
        if a.curve != LINEAR and (a.residual is not None or CURVES[a.curve].has_parameter):
            return False
        (weight, bias, stride), source = found, node.args[0]
        x, dtype, (outputs, inputs, *window) = (
            _value(source),
            _value(node).dtype,
            _value(weight).shape,
        )
        if (
            window != [1, 1]
            or x.dim() != 4
            or not x.numel()
            or not _folding.kernels_take(x, dtype, outputs)
        ):
            return False
        if a.fusion != _folding.ALWAYS_FOLDED and not _folding.wins(
            _folding.count_rows(x, stride), inputs, outputs
        ):
            return False
        call = self.node.graph.call_method
        with self.node.graph.inserting_before(self.node):
            if stride > 1:
                every: Any = ..., slice(None, None, stride), slice(None, None, stride)
                source = self.node.graph.call_function(operator.getitem, (source, every))
            source = call("to", (source, dtype))
            source = call("contiguous", (source,), {"memory_format": torch.channels_last})
        self._replace_source(node, x=source, convolution_weight=weight, convolution_bias=bias)
        return True

    def take_first(self) -> None:
        node = self._source()
        found = _as(as_activation, node)
        if node is None or found is None or not self.arguments.activation().is_identity():
            return
        activation: Activation = found[0]
        source: Any = node.args[0]
        # In place, it also changes what its input is a view of.
        is_private = len(source.users) == 1 and not _shares_memory(source, source.all_input_nodes)
        if activation.slopes is None and (
            not found[1] or (is_private and source.op != "placeholder")
        ):
            self._replace_source(node, x=source, **activation._replace(comes_first=True)._asdict())

    def _next(self) -> fx.Node | None:
        """The only use of the output."""
        while len(self.output.users) == 1:
            (user,) = self.output.users
            if not is_identity(function_of(user), user.args[1:], user.kwargs):
                return user
            self._take(user)
        return None

    def _source(self) -> fx.Node | None:
        """The node that makes x for this layer alone, from values that stay until the layer."""
        node = self.arguments.x
        is_own = len(node.users) == 1 and node is not self.arguments.residual
        return node if is_own and _is_untouched(node.all_input_nodes, node, self.node) else None

    def _take(self, node: fx.Node, **changes: Any) -> None:
        self.arguments = self.arguments._replace(**changes)
        self.output.meta["example_value"] = _value(node)
        node.replace_all_uses_with(self.output)
        node.graph.erase_node(node)

    def _replace_source(self, node: fx.Node, **changes: Any) -> None:
        self.arguments = self.arguments._replace(**changes)
        self.node.args = tuple(self.arguments)
        node.graph.erase_node(node)


def _as(recognise: Any, node: fx.Node | None) -> Any:
    return None if node is None else recognise(function_of(node), node.args[1:], node.kwargs)


def _value(node: Any) -> Any:
    return node.meta.get("example_value")


def _form(tensor: Tensor) -> Any:
    """As text, since comparing symbolic sizes would tie the graph to the answer."""
    return str(tensor.shape), tensor.dtype, tensor.device


def _shares_memory(node: fx.Node, others: list[fx.Node]) -> bool:
    values = [_value(other) for other in others]
    storage = _value(node).untyped_storage()
    return any(isinstance(value, Tensor) and value.untyped_storage() is storage for value in values)


def _is_untouched(watched: list[fx.Node], start: fx.Node, end: fx.Node) -> bool:
    """Whether no node between the two uses their memory, or switches gradients or autocast."""
    tensors, node = [each for each in watched if isinstance(_value(each), Tensor)], start.next
    while node is not end:
        if private.switches_mode(node) or any(
            _shares_memory(t, node.all_input_nodes) for t in tensors
        ):
            return False
        node = node.next
    return True
