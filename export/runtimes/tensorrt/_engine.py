"""Runs an engine through Polygraphy, NVIDIA's runner."""

import importlib.util
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from trt_plugins._gpu import libraries
from trt_plugins._registry import PLUGINS

from ...core._errors import ExportError, explained
from ...core._files import PathLike, existing_file
from ...engine._editions import choose_edition, import_edition
from ...engine._record import read_record
from ...graph._terms import axis_sizes, broken
from ...report import EngineReport, PaddedOutput, TensorSpec
from .._standalone_plugin import TORCH_TYPES
from ._feeds import prepare_feeds
from ._loading import deserialize, explained_by_log


class Engine:
    """An engine, loaded with its plugins, for one thread at a time. Use `with`, or `close` it.

    Raises ExportError, with the cause and the fix, if the file does not load.
    """

    def __init__(self, path: PathLike) -> None:
        path = existing_file(path, "engine")
        self.record = read_record(path)
        self._edition = edition = choose_edition(self.record.tensorrt if self.record else None)
        engine = deserialize(import_edition(edition), path, self.record)
        if self.record and any(plugin.name in self.record.plugins for plugin in PLUGINS):
            with explained(f"{path} cannot run its plugins"):
                libraries()
        self.inputs, self.profile = _inputs_and_profile(engine, self.record)
        self._padded = self.record.padded if self.record else []
        counts = {output.count for output in self._padded}
        self.output_names = [name for name in _tensor_names(engine, "OUTPUT") if name not in counts]
        self._device = torch.cuda.current_device() if torch.cuda.is_available() else -1
        self._runner = _runner_class(edition)(engine)
        with explained_by_log(f"{path} cannot be prepared to run"), self._on_own_device():
            load_cuda_runtime()
            self._runner.activate()

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, torch.Tensor]:
        """Takes tensors or arrays, in order or by name. Returns the outputs by name, on the CPU."""
        outputs = real_rows(self._infer(self._prepared(inputs, named_inputs)), self._padded)
        return {name: outputs[name].clone() for name in self.output_names}  # It reuses its buffers.

    def close(self) -> None:
        if self._runner.is_active:
            with self._on_own_device():
                self._runner.deactivate()

    def _prepared(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        with self._on_own_device():
            feeds = prepare_feeds(inputs, named, self.inputs, self.profile)
        sizes = axis_sizes(self.inputs, feeds)
        for condition in broken(self.record.conditions if self.record else [], sizes):
            raise ExportError(f"The engine is right only where {condition}, and not at {sizes}.")
        return feeds

    def _infer(self, feeds: dict[str, torch.Tensor], **options: Any) -> dict[str, torch.Tensor]:
        with self._on_own_device(), explained_by_log("The engine failed"):
            if any(tensor.is_cuda for tensor in feeds.values()):
                torch.cuda.current_stream().synchronize()  # The runner has a stream of its own.
            return self._runner.infer(feeds, **options)

    def _infer_on_gpu(self, feeds: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The outputs stay in the runner's buffers."""
        outputs = self._infer(feeds, copy_outputs_to_host=False, return_raw_buffers=True)
        type_of = self._runner.engine.get_tensor_dtype
        return {
            name: filled_part(x, TORCH_TYPES[type_of(name).name]) for name, x in outputs.items()
        }

    @contextmanager
    def _on_own_device(self) -> Iterator[None]:
        """The runner keeps its buffers, and those made in inference mode could never change."""
        with torch.cuda.device(self._device), torch.inference_mode(False):
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def real_rows(
    outputs: Mapping[str, torch.Tensor], padded: Sequence[PaddedOutput]
) -> dict[str, torch.Tensor]:
    cut = {p.name: outputs[p.name].narrow(p.axis, 0, int(outputs[p.count])) for p in padded}
    return {**outputs, **cut}


def filled_part(output: Any, dtype: torch.dtype) -> torch.Tensor:
    """Where the data decides an output's size, its buffer is larger. Polygraphy fails on that."""
    shape = tuple(output.shape)
    return output.array[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _runner_class(edition: str) -> Any:
    with explained("Running an engine needs Polygraphy", "Run `pip install polygraphy`."):
        from polygraphy import config

        # Its TensorRT backend reads this when it is first imported.
        config.USE_TENSORRT_RTX = edition == "tensorrt-rtx"
        from polygraphy.backend.trt import TrtRunner
    return TrtRunner


def load_cuda_runtime() -> None:
    """Polygraphy looks on LD_LIBRARY_PATH, but not where the wheels of CUDA 13 put the library."""
    from polygraphy import cuda

    wheels = importlib.util.find_spec("nvidia")
    roots = map(Path, (wheels and wheels.submodule_search_locations) or ())
    folders = [str(file.parent) for root in roots for file in root.glob("*/lib/libcudart.so*")]
    before = os.environ.get("LD_LIBRARY_PATH", "")
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [before, *folders]))
    try:
        cuda.wrapper()
    finally:
        os.environ["LD_LIBRARY_PATH"] = before
        if not before:
            del os.environ["LD_LIBRARY_PATH"]


def _tensor_names(engine: Any, mode: str) -> list[str]:
    names = (engine.get_tensor_name(index) for index in range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name).name == mode]


def _inputs_and_profile(
    engine: Any, record: EngineReport | None
) -> tuple[list[TensorSpec], dict[str, list[int]]]:
    """What the engine itself says, for its first profile. Only the record names the axes."""
    named = {spec.name: spec.shape for spec in (record.inputs if record else ())}
    inputs = []
    profile: dict[str, list[int]] = {}
    for name in _tensor_names(engine, "INPUT"):
        shape, type_ = list(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name).name
        if type_ not in TORCH_TYPES or engine.get_tensor_format(name).name != "LINEAR":
            raise ExportError(f"The engine's input {name!r} is packed or quantised: not supported.")
        for axis in [axis for axis, size in enumerate(shape) if size < 0]:
            sizes = [dims[axis] for dims in engine.get_tensor_profile_shape(name, 0)]
            is_batch = axis == 0 and profile.get("batch", sizes) == sizes
            label = "batch" if is_batch else f"{name}_{axis}"
            shape[axis] = named[name][axis] if name in named else label
            profile[shape[axis]] = sizes
        inputs.append(TensorSpec(name, str(TORCH_TYPES[type_]).removeprefix("torch."), shape))
    return inputs, profile
