"""Runs a graph's float arithmetic in torch, on a GPU if there is one, so that it has gradients.

All else comes from ONNX Runtime, as given values: sizes, masks, indices, and the results of the
operators that torch does not reproduce.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from ..graph._flow import on_data
from ..graph._nodes import readers
from ..load._inputs import Tensors, as_feeds
from ..load._samples import Samples
from ..runtimes._onnxruntime import run_session, session_of, with_outputs
from ._torch_ops import OPS, is_differentiable

Values = dict[ir.Value, Tensor]
Change = Callable[[ir.Node, list[Tensor | None]], None]
_ONLY_CHECK = ("IsNaN", "IsInf")  # rounding does not change their answer
# Whose attributes have more forms than torch has, so that each node is tried before it is trusted.
_TRIED = (
    "Resize",
    "Pad",
    "ConvTranspose",
    "MaxPool",
    "AveragePool",
    "Max",
    "Min",
    "Clip",
    "Einsum",
)


class TorchGraph:
    def __init__(self, model: ir.Model, samples: Samples) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model, self._constants = model, dict[ir.Value, Tensor]()
        data = on_data(model)
        nodes = [n for n in model.graph if is_differentiable(n) and n.outputs[0] in data]
        example = next(samples.split(2)[0].batches()).inputs
        unlike = self._unlike([node for node in nodes if node.op_type in _TRIED], example)
        self.nodes = [node for node in nodes if node not in unlike]
        self.made = {value for node in self.nodes for value in node.outputs}
        own = {*self.nodes, *(node for node in model.graph if node.op_type in _ONLY_CHECK)}
        # Where the gradients start.
        self.ends = [
            value
            for node in self.nodes
            for value in node.outputs
            if value.is_graph_output() or any(n not in own for n, _ in readers(value))
        ]
        self._given = self._source(v for n in self.nodes for v in n.inputs if v not in self.made)

    def given_for(self, samples: Samples) -> list[Values]:
        """In the smallest batches that serve, since backward holds all of a batch's values."""
        return [self._given(batch.inputs) for batch in samples.batches(lambda size: size == 2)]

    def run(self, nodes: Iterable[ir.Node], values: Values, change: Change | None = None) -> None:
        """Adds their results to `values`. `change` may replace a node's inputs in their list."""
        for node in nodes:
            inputs = [None if v is None else self.value_of(v, values) for v in node.inputs]
            if change:
                change(node, inputs)
            results = OPS[node.op_type](node, *inputs)
            results = [results] if isinstance(results, Tensor) else results
            values.update(zip(node.outputs, results, strict=True))

    def value_of(self, value: ir.Value, values: Values) -> Tensor:
        if value.const_value is None:
            return values[value]
        if value not in self._constants:
            self._constants[value] = self.tensor(value.const_value.numpy())
        return self._constants[value]

    def tensor(self, array: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # it may be read-only, and is only read
            return torch.as_tensor(array, device=self.device)

    def _source(self, wanted: Iterable[ir.Value | None]) -> Callable[[Tensors], Values]:
        values = {v.name or "": v for v in wanted if v is not None and v.const_value is None}
        inner = [name for name, value in values.items() if value.producer()]
        part = with_outputs(self._model, inner)
        passes.RemoveUnusedNodesPass()(part)  # a session would run them
        session = session_of(part, False) if inner else None

        def fetch(inputs: Tensors) -> Values:
            found = as_feeds(inputs)
            found = {**found, **(run_session(session, found) if session else {})}
            tensors = ((value, self.tensor(found[name])) for name, value in values.items())
            return {v: x.float() if v.dtype == ir.DataType.FLOAT else x for v, x in tensors}

        return fetch

    def _unlike(self, nodes: list[ir.Node], example: Tensors) -> set[ir.Node]:
        """Those whose result in torch is not ONNX Runtime's."""
        exact = self._source(v for n in nodes for v in (*n.inputs, *n.outputs))(example)
        unlike = set(nodes)
        for node in nodes:
            with suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                self.run([node], values := dict(exact))
                expected = exact[node.outputs[0]]
                peak = float(expected.abs().max()) if expected.numel() else 0
                torch.testing.assert_close(
                    values[node.outputs[0]], expected, rtol=0, atol=peak / 100
                )
                unlike.remove(node)
        return unlike
