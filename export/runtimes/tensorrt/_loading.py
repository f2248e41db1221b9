"""Deserialises an engine, or says why that failed. TensorRT itself only returns None."""

import functools
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

import trt_plugins

from ...core._errors import ExportError, summary
from ...engine._record import record_path
from ...report import EngineReport
from .._backend import CannotRunHere

_logged_errors: deque[str] = deque(maxlen=2)


def deserialize(trt: Any, path: Path, record: EngineReport | None) -> Any:
    trt.init_libnvinfer_plugins(_logger(trt), "")
    trt_plugins.register(trt)
    known = {creator.name for creator in trt.get_plugin_registry().all_creators}
    if missing := [name for name in (record.plugins if record else ()) if name not in known]:
        raise ExportError(
            f"{path} needs the plugin {missing[0]}, which is not registered. Register it before "
            "loading; if its name starts with Trainops, upgrade trainops."
        )
    with explained_by_log(f"{path} cannot be loaded"):
        plan, runtime = path.read_bytes(), _runtime(trt)
        engine = runtime and runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise _diagnose(trt, path, plan, record)
    return engine


@contextmanager
def explained_by_log(what: str) -> Iterator[None]:
    """Gives a failure its cause, which a plugin has kept or TensorRT has logged."""
    _logged_errors.clear()
    try:
        try:
            yield
        finally:
            trt_plugins.raise_if_failed()
    except Exception as error:
        raise ExportError(f"{what}: {summary(error)}{_log()}") from error


def _runtime(trt: Any) -> Any:
    """None if CUDA does not start. An engine keeps its runtime alive."""
    with suppress(TypeError):  # how the bindings report a null pointer
        return trt.Runtime(_logger(trt))


def _diagnose(trt: Any, path: Path, plan: bytes, record: EngineReport | None) -> ExportError:
    if record is None:
        return ExportError(_guess(trt, path, plan))
    if record.tensorrt_version != trt.__version__:
        return ExportError(
            f"{path} was built by {record.tensorrt} {record.tensorrt_version}, and "
            f"{trt.__version__} cannot load it. Build it again from {record.onnx}, or run "
            f"`pip install {record.tensorrt}=={record.tensorrt_version}`."
        )
    needs = "an RTX card" if record.tensorrt == "tensorrt-rtx" else "the kind of GPU that built it"
    if record.tensorrt == "tensorrt-rtx" and not record.turing:
        needs += " from Ampere on (for Turing, build with --turing)"
    # Without a GPU, the log only says in several ways that CUDA did not start.
    cause, log = ("", _log()) if torch.cuda.is_available() else (", where torch sees no GPU", "")
    return CannotRunHere(
        f"{path.name} is intact, but {record.tensorrt} cannot load it on this machine{cause}. "
        f"It needs {needs}, a recent driver and enough free memory.{log}"
    )


def _guess(trt: Any, path: Path, plan: bytes) -> str:
    # The header is undocumented, so it only ever explains a failure.
    if plan[1:4] != b"trt":
        return f"{path} is not a TensorRT engine. `trainops build` makes one from an ONNX file."
    if len(plan) < 24 or len(plan) < struct.unpack_from("<Q", plan, 16)[0] < 2**40:
        return f"{path} is cut short. Copy or build it again."
    return (
        f"{trt.__name__} {trt.__version__} cannot load {path}, and {record_path(path).name} is "
        "not there to say why. An engine needs the TensorRT and the kind of GPU that it was "
        f"built for, and its plugins registered. Build it again on this machine.{_log()}"
    )


def _log() -> str:
    return "".join(f"\n  TensorRT: {message[:500]}" for message in _logged_errors)


@functools.cache  # TensorRT keeps the first logger that it is given.
def _logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                _logged_errors.append(message)

    return Logger()
