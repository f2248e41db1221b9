"""Runs ONNX graphs with ONNX Runtime on the CPU."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..core._errors import explained
from ..core._files import scratch_folder
from ..graph._onnx_file import load_onnx, save_onnx
from ..graph._specs import input_specs, precision_of, quantised_as
from ..passes.plugins._batch_norm import replace_plugins
from ._backend import Arrays, Backend
from ._emulation import emulate
from ._numeric import as_numbers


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
        if self.precision == "bf16":
            self.notes.append(
                "bf16 was emulated: each node ran in fp32 and its result was rounded."
            )
            emulate(self.graph, ir.DataType.BFLOAT16)
        return had_plugins or self.precision == "bf16"

    def session(self, path: Path) -> Any:
        return cpu_session(path, self.optimised)

    def in_gpu_arithmetic(self) -> Backend | None:
        if self.precision != "fp16":
            return None
        strict, graph = copy.copy(self), self.graph.clone()
        emulate(graph, ir.DataType.FLOAT16)
        strict._session = self.session_for(graph)
        return strict

    def session_for(self, model: ir.Model) -> Any:
        with scratch_folder() as folder:
            save_onnx(model, Path(folder, self.path.name))
            return self.session(Path(folder, self.path.name))

    def run(self, feeds: Arrays) -> Arrays:
        return run_session(self._session, feeds)

    def output_shapes(self) -> dict[str, list[int | str]]:
        """As the session infers them."""
        return {
            spec.name: [size if isinstance(size, int) else size or "?" for size in spec.shape]
            for spec in self._session.get_outputs()
        }

    def layer_results(self, feeds: Arrays, references: Arrays) -> Arrays:
        if not references:
            return {}
        return run_session(self.session_for(with_outputs(self.graph, list(references))), feeds)


def session_of(model: ir.Model, optimised: bool) -> Any:
    with scratch_folder() as folder:
        save_onnx(model, folder / "model.onnx", is_scratch=True)
        return cpu_session(folder / "model.onnx", optimised)


def served_session(model: ir.Model, optimised_to: Path | None = None) -> Any:
    """A default session on one thread. It can write out the graph that it runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if optimised_to:
        options.optimized_model_filepath = str(optimised_to)
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, f"{optimised_to.name}.data")
    with scratch_folder() as folder, explained("ONNX Runtime cannot load the graph"):
        save_onnx(model, path := folder / "model.onnx", is_scratch=not optimised_to)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def cpu_session(path: Path, optimised: bool) -> Any:
    """If `optimised`, it computes as a session with no options does."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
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
        return as_numbers(dict(zip(names, session.run(names, converted), strict=True)))


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy, sharing the weights, whose outputs are the named values."""
    clone = model.clone()
    values = ir.convenience.create_value_mapping(clone.graph)
    clone.graph.outputs.clear()
    clone.graph.outputs.extend(values[name] for name in names)
    return clone
