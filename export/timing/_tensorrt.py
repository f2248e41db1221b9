"""Times an engine, with its buffers on the GPU and in pinned memory."""

from collections import defaultdict
from pathlib import Path

import torch

from ..core._errors import ExportError
from ..engine._editions import import_edition
from ..engine._record import source_of
from ..graph._onnx_file import load_onnx
from ..runtimes._backend import Arrays
from ..runtimes.tensorrt._engine import Engine
from ._stopwatch import Call, Runner

_PROFILED_RUNS = 5


class EngineRunner(Runner):
    def __init__(self, path: Path) -> None:
        self.engine = engine = Engine(path)
        if not torch.cuda.is_available():
            engine.close()
            raise ExportError("Timing an engine needs a CUDA build of torch. Install one.")
        source = engine.record and source_of(path, engine.record)
        super().__init__(
            inputs=engine.inputs,
            device=torch.cuda.get_device_name(),
            precision=engine.record.precision if engine.record else "unknown",
            graph=load_onnx(source) if source else None,
            profile=engine.profile,
        )

    def prepare(self, feeds: Arrays) -> Call:
        hosts = {name: x.pin_memory() for name, x in self.engine._prepared((), feeds).items()}
        devices = {name: x.cuda() for name, x in hosts.items()}
        outputs: dict[str, torch.Tensor] = {}

        def upload() -> None:
            for name, x in hosts.items():
                devices[name].copy_(x, non_blocking=True)
            torch.cuda.synchronize()

        def compute() -> None:
            outputs.update(self.engine._infer_on_gpu(devices))

        return Call(upload, compute, lambda: [x.cpu() for x in outputs.values()])

    def node_times(self, feeds: Arrays) -> dict[tuple[str, str], float]:
        times: dict[tuple[str, str], float] = defaultdict(float)

        class Profiler(import_edition(self.engine._edition).IProfiler):  # type: ignore[misc]
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name, ""] += ms / _PROFILED_RUNS

        call = self.prepare(feeds)
        self._profiler = self.engine._runner.context.profiler = (
            Profiler()
        )  # it keeps only a pointer
        for _ in range(_PROFILED_RUNS):
            call.compute()
        return times

    def close(self) -> None:
        self.engine.close()
