"""Runs ONNX graphs with ONNX Runtime on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from ..core._errors import explained
from ..core._files import scratch_folder
from ..graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    set_attributes,
)
from ..graph._onnx_file import load_onnx, save_onnx
from ..graph._specs import input_specs, precision_of, quantised_as
from ..graph._terms import read_terms
from ..passes.plugins._batch_norm import replace_plugins
from ._backend import Arrays, Backend

_BF16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT


class OnnxRuntime(Backend):
    graph: ir.Model
    optimised = True

    def __init__(self, path: Path) -> None:
        graph = load_onnx(path)
        super().__init__(
            inputs=input_specs(graph),
            outputs=[value.name or "" for value in graph.graph.outputs],
            precision=precision_of(graph),
            quantised=quantised_as(graph),
            graph=graph,
        )
        self.path = path
        self._session = self.session_for(graph) if self.prepare() else self.session(path)
        # Later sessions have outputs inside the graph, on which ONNX Runtime's fusions can crash.
        self.optimised = False

    def prepare(self) -> bool:
        """Changes `graph` if the file cannot run as it is, and says whether it did."""
        had_plugins = replace_plugins(self.graph)
        if had_plugins:
            self.notes.append("Standard operators stood in for the TensorRT plugins.")
        if self.quantised and not _is_for_cpu(self.graph):
            self.notes.append(
                f"{self.quantised} was emulated: values were rounded, and multiplied as floats."
            )
        if self.precision == "fp16":
            self.notes.append("On a CPU, ONNX Runtime computes most fp16 nodes in fp32.")
        if self.precision == "bf16":
            self.notes.append(
                "bf16 was emulated: each node ran in fp32 and its result was rounded."
            )
            _emulate_bf16(self.graph)
        return had_plugins or self.precision == "bf16"

    def session(self, path: Path) -> Any:
        return cpu_session(path, self.optimised, _is_for_cpu(self.graph))

    def session_for(self, model: ir.Model) -> Any:
        with scratch_folder() as folder:
            save_onnx(model, Path(folder, self.path.name))
            return self.session(Path(folder, self.path.name))

    def run(self, feeds: Arrays) -> Arrays:
        return run_session(self._session, feeds)

    def layer_results(self, feeds: Arrays, references: Arrays) -> Arrays:
        if not references:
            return {}
        return run_session(self.session_for(with_outputs(self.graph, list(references))), feeds)


def session_of(model: ir.Model, optimised: bool) -> Any:
    with scratch_folder() as folder:
        save_onnx(model, folder / "model.onnx")
        return cpu_session(folder / "model.onnx", optimised, _is_for_cpu(model))


def _is_for_cpu(model: ir.Model) -> bool:
    return read_terms(model).target == "onnxruntime"


def cpu_session(path: Path, optimised: bool, integer_kernels: bool) -> Any:
    """Those kernels overflow on some CPUs, unless the weights were rounded for them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "0" if integer_kernels else "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with explained(f"ONNX Runtime cannot load {path.name}"):
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def typed_feeds(session: Any, feeds: Arrays) -> dict[str, np.ndarray]:
    types = {"tensor(float16)": np.float16, "tensor(double)": np.float64}
    return {
        spec.name: feeds[spec.name].astype(types.get(spec.type, feeds[spec.name].dtype), copy=False)
        for spec in session.get_inputs()
    }


def run_session(session: Any, feeds: Arrays) -> dict[str, np.ndarray]:
    converted = typed_feeds(session, feeds)
    names = [spec.name for spec in session.get_outputs()]
    shapes = ", ".join("x".join(map(str, array.shape)) for array in feeds.values())
    with explained(f"ONNX Runtime fails on the input {shapes}"):
        return dict(zip(names, session.run(names, converted), strict=True))


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy, sharing the weights, whose outputs are the named values."""
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in names)
    return copy


def _emulate_bf16(model: ir.Model) -> None:
    """The CPU provider has almost no bf16 kernels."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.ShapeInferencePass()(model)
    for graph in list(model.graphs()):
        for value in list(graph.initializers.values()):
            if value.const_value is not None and value.const_value.dtype == _BF16:
                array = value.const_value.numpy().astype(np.float32)
                value.replace_all_uses_with(add_initializer(graph, f"{value.name}.fp32", array))
                del graph.initializers[value.name or ""]
        for value in graph.inputs:
            if value.dtype == _BF16:
                value.type = ir.TensorType(_FP32)
        for node in list(graph):
            if op_type(node) == "Cast" and attribute(node, "to") == _BF16:
                set_attributes(node, to=int(_FP32))
            for value in (value for value in node.outputs if value.dtype == _BF16):
                value.type = ir.TensorType(_FP32)
                for dtype in (_BF16, _FP32):
                    cast = node_like(value, "Cast", [value], {"to": int(dtype)}, dtype)
                    append_after(value, cast)
                    value = cast.outputs[0]
    passes.NameFixPass()(model)
