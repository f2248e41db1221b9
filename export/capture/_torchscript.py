"""The other ways to a graph: TorchScript's tracer and its compiler.

The tracer knows LSTMs of any length and torchvision's detectors. But it follows each of Python's
decisions silently, so this file watches for those.
"""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn
from torch.overrides import TorchFunctionMode

from trainops.runtime._torch_private import pytree, script

from ..core._errors import ExportError, listing
from ..core._files import scratch_folder
from ..graph._marks import MODULE_KEY, Mark, write_marks
from ..graph._nodes import op_type, required_input
from ..graph._onnx_file import load_onnx
from ..load._inputs import Tensors, call_arguments
from ..load._torch_model import inference_copy, named_outputs, plain_attention
from ._assumptions import decisions_on_sizes
from ._axes import Axes
from ._captured import Captured, explained_briefly, is_models_code, place_in, quiet
from ._names import name_interface

_LAST_OPSET = 20  # that this exporter writes
_TO_PYTHON = {"__bool__", "__int__", "__float__", "item", "tolist", "numpy", "equal", "allclose"}
_SHAPE_ONLY = {"size", "numel", "dim", "__len__", "new_zeros", "new_ones", "new_full", "new_empty"}
_SHAPE_ONLY |= {"zeros_like", "ones_like", "full_like", "empty_like", "_shape_as_tensor"}
_LIKE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def by_tracing(
    module: nn.Module, inputs: Tensors, outputs: list[str], axes: Axes, opset: int
) -> Captured:
    unused = inference_copy(module) if any(axes.values()) else None  # it remembers no size
    observed = _Observed(module, list(inputs))
    with explained_briefly("torch.jit.trace cannot trace the model"):
        model = _converted(observed, inputs, axes, opset)
    if observed.watcher.on_values:
        place = observed.watcher.on_values[0]
        raise ExportError(
            f"torch.jit.trace would fix a data-dependent decision at {place}. Write it with "
            "torch.where or torch.cond."
        )
    graph, marks = model.graph, {}
    for value, (name, call) in zip(graph.outputs[len(outputs) :], observed.layers, strict=True):
        while op_type(producer := value.producer()) == "Identity":
            value = required_input(producer)  # type: ignore[arg-type]
        if producer is not None and value not in marks:
            marks[value] = name, call, observed.calls[name]
            producer.metadata_props[MODULE_KEY] = name
    while len(graph.outputs) > len(outputs):
        graph.outputs.pop()
    passes.RemoveUnusedNodesPass()(model)
    for weight in list(graph.initializers.values()):
        weight.name = (weight.name or "").removeprefix("model.")
    _name(model, list(inputs), outputs)
    write_marks(model, [Mark(value.name or "", *mark) for value, mark in marks.items()])
    captured = Captured(model, "torch.jit.trace")
    if unused is not None and (places := list(dict.fromkeys(observed.watcher.on_sizes))):
        first = os.path.basename(places[0])
        captured.assumptions, is_all = decisions_on_sizes(unused, inputs, axes, first)
        if not is_all:
            captured.blind_at = first
            captured.notes.append(f"Tracing fixed what Python made of a size at {listing(places)}.")
    return captured


def by_scripting(
    module: nn.Module, inputs: Tensors, outputs: list[str], axes: Axes, opset: int
) -> Captured:
    with explained_briefly("torch.jit.script cannot compile the model"), quiet():
        if call_arguments(module, inputs)[1] or "forward" in vars(module):
            raise TypeError("it takes only tensors, in the order of forward's parameters")
        model = _converted(script(module), inputs, axes, opset)
    _name(model, list(inputs), outputs)
    return Captured(model, "torch.jit.script", notes=["Its layers have no names for parity."])


def _converted(module: nn.Module, inputs: Tensors, axes: Axes, opset: int) -> ir.Model:
    with (
        scratch_folder() as folder,
        quiet(),
        _silenced(1),
        _silenced(2),
        torch.no_grad(),
        plain_attention(),
    ):
        torch.onnx.export(
            module.eval(),
            tuple(x.clone() for x in inputs.values()),
            str(folder / "model.onnx"),
            dynamo=False,
            opset_version=min(opset, _LAST_OPSET),
            input_names=list(inputs),
            dynamic_axes=axes,
            do_constant_folding=False,  # which would fold the batch norms too
        )
        model = ir.external_data.load_to_model(load_onnx(folder / "model.onnx"))
        if opset > _LAST_OPSET:
            model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    model.ir_version = max(model.ir_version, 10)  # the first with notes on nodes
    return model


@contextmanager
def _silenced(descriptor: int) -> Iterator[None]:
    """From C++, the exporter warns of its internals, and prints the whole graph when it fails."""
    sys.stdout.flush()
    kept = os.dup(descriptor)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        os.dup2(kept, descriptor)
        os.close(kept)


def _name(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    """The exporter's shapes inside the graph are the example's, or guesses. So they are redone."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.is_graph_output() and value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))
        else:
            value.shape = None
    name_interface(model, inputs, outputs)
    passes.ShapeInferencePass(strict_mode=False)(model)


class _Observed(nn.Module):
    """Returns each innermost module's result after the model's own, so that it can be marked."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.layers: list[tuple[str, int]] = []
        self.calls: Counter[str] = Counter()
        self.watcher = _Decisions()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = []

        def keep(name: str, module: nn.Module, args: Any, result: Any) -> None:
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                results.append(result.clone())  # the next layer may work in place
                self.layers.append((name, self.calls[name]))
            self.calls[name] += 1

        args, kwargs = call_arguments(self.model, dict(zip(self.names, tensors, strict=True)))
        self.watcher.data.update({id(x): x for x in tensors})
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if name and (hasattr(module, "running_var") or not list(module.children())):
                    stack.enter_context(module.register_forward_hook(partial(keep, name)))
            with self.watcher:
                result = self.model(*args, **kwargs)
        self.watcher.data.clear()
        return *named_outputs(result).values(), *results


class _Decisions(TorchFunctionMode):
    """Finds where a traced tensor becomes a Python value, and whether it held data or a size."""

    def __init__(self) -> None:
        super().__init__()
        self.data: dict[int, torch.Tensor] = {}
        self.on_values: list[str] = []
        self.on_sizes: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        read = args[:1] if name in _LIKE_FIRST else pytree.tree_leaves((args, kwargs))
        holds_data = any(id(x) in self.data for x in read)
        if name in _TO_PYTHON or name in ("__len__", "__index__"):
            stack = traceback.extract_stack()[:-1]
            frames = [frame for frame in stack if is_models_code(frame.filename)]
            # torch's recurrent layers only check a packed sequence, which ONNX has a form for.
            in_rnn = stack[-1].filename in (nn.modules.rnn.__file__, nn.utils.rnn.__file__)
            if (
                frames
                and not in_rnn
                and not (frames[-1].line or "").startswith(("assert ", "torch._assert"))
            ):
                if holds_data and name in _TO_PYTHON:
                    self.on_values.append(place_in(frames))
                elif frames[-1] is stack[-1]:  # torch's own layers only check their input
                    self.on_sizes.append(place_in(frames))
        elif holds_data and name not in _SHAPE_ONLY and not isinstance(result, torch.Size):
            written = args[:1] if name == "__setitem__" else pytree.tree_leaves(result)
            self.data.update({id(x): x for x in written if isinstance(x, torch.Tensor)})
        return result
