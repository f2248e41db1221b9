"""Times an ONNX file on ONNX Runtime's CPU or CUDA provider, set up as a server would have it."""

import json
import os
import platform
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from ..core._errors import ExportError, explained
from ..core._files import scratch_folder
from ..graph._onnx_file import load_onnx
from ..graph._specs import input_specs, precision_of, quantised_as
from ..runtimes._backend import Arrays
from ..runtimes._onnxruntime import typed_feeds
from ..runtimes._onnxruntime_cuda import WITHOUT_TF32, cuda_session
from ._stopwatch import WARM_UP, Call, Runner

_PROFILED_RUNS = 5


class OnnxRuntimeRunner(Runner):
    def __init__(self, path: Path, on_gpu: bool, threads: int | None) -> None:
        graph = load_onnx(path)
        if any(node.domain == "trainops" for node in graph.graph):
            raise ExportError(f"{path} holds TensorRT plugins. Build its engine, and profile that.")
        self.path, self.on_gpu, self.threads = path, on_gpu, threads
        self._session = self._opened(None)
        cpu = f"{platform.machine()}, {threads or os.cpu_count()} thread(s)"
        super().__init__(
            inputs=input_specs(graph),
            device=torch.cuda.get_device_name(0) if on_gpu and torch.cuda.is_available() else cpu,
            precision=quantised_as(graph) or precision_of(graph),
            graph=graph,
        )
        if on_gpu:
            self.notes.append("TF32 was off.")

    def prepare(self, feeds: Arrays) -> Call:
        session, feeds = self._session, typed_feeds(self._session, feeds)
        with explained(f"ONNX Runtime fails on {self.path.name}", "Check --input."):
            session.run(None, feeds)
        if not self.on_gpu:
            return Call(None, lambda: session.run(None, feeds), None)
        binding = session.io_binding()
        values = {
            n: onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for n, x in feeds.items()
        }
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)

        def upload() -> None:
            for name, value in values.items():
                value.update_inplace(feeds[name])
            binding.synchronize_inputs()

        def compute() -> None:
            for output in session.get_outputs():  # anew, as their sizes may follow from the data
                binding.bind_output(output.name, "cuda", 0)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return Call(upload, compute, binding.copy_outputs_to_cpu)

    def node_times(self, feeds: Arrays) -> dict[tuple[str, str], float]:
        with scratch_folder() as folder:
            session = self._opened(folder / "profile")
            for _ in range(WARM_UP + _PROFILED_RUNS):
                session.run(None, typed_feeds(session, feeds))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        # On a GPU a node's own event covers only the launch. Kernels have events of their own.
        kernels = [event for event in events if event.get("cat") == "Kernel"]
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        named = [event for event in kernels if "parent_name" in event["args"]]
        start = sorted(e["ts"] for e in events if e["name"] == "model_run")[WARM_UP]
        times: dict[tuple[str, str], float] = defaultdict(float)
        for event in (event for event in named or nodes if event["ts"] >= start):
            name = event["args"].get("parent_name", event["name"]).removesuffix("_kernel_time")
            times[name, event["args"].get("op_name", "")] += event["dur"] / 1e3 / _PROFILED_RUNS
        if self.on_gpu and not named:
            self.notes.append(
                "This ONNX Runtime reports no kernel times, so each layer's is the host's time "
                "to launch it. Profile an engine for the GPU's."
            )
        return times

    def _opened(self, profile_to: Path | None) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = self.threads or 0
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        if self.on_gpu:
            return cuda_session(self.path, options, WITHOUT_TF32)
        with explained(f"ONNX Runtime cannot load {self.path.name}"):
            return onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
