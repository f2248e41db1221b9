"""`verify --backend onnxruntime-cuda`."""

import contextlib
import copy
import io
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import NameFixPass

from ..core._errors import ExportError, explained, listing
from ..graph._nodes import SHAPE_READERS, node_like, op_type
from ..passes.plugins._batch_norm import replace_plugins
from ._backend import Backend
from ._onnxruntime import OnnxRuntime

WITHOUT_TF32 = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
_CUDA = "CUDAExecutionProvider"
_BF16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_NEEDS = (
    "It needs an NVIDIA GPU, the CUDA and cuDNN libraries that a CUDA build of torch brings, "
    "and a kernel for each operator at the file's precision."
)


class OnnxRuntimeCuda(OnnxRuntime):
    def prepare(self) -> bool:
        ends = (*self.graph.graph.inputs, *self.graph.graph.outputs)
        self._runs_as_it_is = not replace_plugins(self.graph) and all(
            value.dtype != _BF16 for value in ends
        )
        return True

    def with_defaults(self) -> Backend | None:
        if not self._runs_as_it_is:
            return None
        served, options = copy.copy(self), onnxruntime.SessionOptions()
        options.log_severity_level = 4
        served._session = cuda_session(self.path, options, {})
        served.precision = "tf32" if self.precision == "fp32" else self.precision
        return served

    def in_gpu_arithmetic(self) -> None:
        return None

    def session_for(self, model: ir.Model) -> Any:
        model = model.clone()
        _fp32_in_place_of_bf16(model.graph)
        NameFixPass()(model)
        session = super().session_for(model)
        if stranded := _data_nodes_on_cpu(session, model):
            raise ExportError(
                f"The CUDA provider has no kernel for {listing(stranded)}, and the CPU would step "
                "in. Export in another precision or opset, or use --backend onnxruntime."
            )
        return session

    def session(self, path: Path) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures arrive as exceptions.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not self.optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return cuda_session(path, options, WITHOUT_TF32)


def cuda_session(path: Path, options: Any, settings: dict[str, str]) -> Any:
    if _CUDA not in onnxruntime.get_available_providers():
        raise ExportError(
            "This ONNX Runtime has no CUDA provider. Run "
            "`pip uninstall onnxruntime && pip install --force-reinstall onnxruntime-gpu`."
        )
    provider = _CUDA, dict(settings)
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    with explained(f"The CUDA provider cannot load {path.name}", _NEEDS):
        session = onnxruntime.InferenceSession(path, options, [provider], enable_fallback=0)
    if _CUDA not in session.get_providers():
        raise ExportError(f"The CUDA provider did not start. {_NEEDS}")
    return session


def _data_nodes_on_cpu(session: Any, model: ir.Model) -> list[str]:
    """Arithmetic on shapes belongs on the CPU. That rules out `disable_cpu_ep_fallback`."""
    data = {value for value in model.graph.inputs if not value.is_initializer()}
    on_shapes = set()
    for node in model.graph.all_nodes():
        has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if op_type(node) in SHAPE_READERS or not (has_body or data.intersection(node.inputs)):
            on_shapes.add(node.name)
        else:
            data.update(node.outputs)
    return [
        f"{node.name} ({node.op_type})"
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != _CUDA
        for node in part.get_nodes()
        if node.name not in on_shapes
    ]


def _fp32_in_place_of_bf16(graph: ir.Graph) -> None:
    """For inputs and outputs, which pass through NumPy."""
    for value in [value for value in graph.outputs if value.dtype == _BF16]:
        cast = node_like(value, "Cast", [value], {"to": _FP32}, _FP32)
        graph.append(cast)
        graph.outputs[graph.outputs.index(value)] = cast.outputs[0]
        value.name, cast.outputs[0].name = cast.outputs[0].name, value.name
    for value in [value for value in graph.inputs if value.dtype == _BF16]:
        cast = node_like(value, "Cast", [value], {"to": _BF16})
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        value.type = ir.TensorType(_FP32)
        graph.insert_before(graph.node(0), cast)
