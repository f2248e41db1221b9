"""Compiles kernels with NVRTC and launches them through pycuda, in order with a foreign stream."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ._errors import PluginError

THREADS = 256  # in every block: kThreads in common.cuh
_KERNELS = Path(__file__).with_name("kernels")
_lock = threading.Lock()
T = TypeVar("T")


class Launch(NamedTuple):
    file: str  # in kernels/
    kernel: str  # a C++ name, with any template arguments
    blocks: int
    arguments: tuple[int | float, ...]  # An int is a pointer or a long long; a float is a float.


def run_on_stream(stream: int, launches: Sequence[Launch]) -> None:
    """Runs the kernels after all that `stream` holds now, and before all that it gets later."""
    if not launches:
        return
    _, driver = libraries()
    with _lock:
        # A thread that has not touched CUDA yet is on device 0, as for CUDA's runtime.
        current = int(_checked(driver.cuCtxGetCurrent()))
        device = _device(int(_checked(driver.cuCtxGetDevice())) if current else 0)
        if current not in (0, device.context.handle):
            raise PluginError(
                "the current CUDA context is not the device's primary context. "
                "Import pycuda.autoprimaryctx in place of pycuda.autoinit."
            )
        device.context.push()
        try:
            device.run(stream, launches)
        finally:
            device.context.pop()


@functools.cache
def libraries() -> tuple[Any, Any]:
    """pycuda's driver module, started, and that of cuda.bindings."""
    try:
        import pycuda.driver
        from cuda.bindings import driver
    except ImportError as error:
        raise PluginError(
            f"The plugins need an NVIDIA driver, pycuda and cuda-bindings ({error}). "
            "Run `pip install pycuda cuda-bindings`."
        ) from error
    try:
        pycuda.driver.init()
    except pycuda.driver.Error as error:
        raise PluginError(f"The plugins need a CUDA GPU ({error}).") from error
    return pycuda.driver, driver


def compile_kernel(file: str, kernel: str, architecture: str) -> tuple[bytes, str]:
    """The machine code and the kernel's name in it. Needs no GPU and no nvcc."""
    from cuda.bindings import nvrtc

    source = (_KERNELS / file).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        options = [b"-std=c++17", f"-arch={architecture}".encode(), b"-I" + bytes(_KERNELS)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise PluginError(f"NVRTC cannot compile {kernel}: {log[:-1].decode()}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), _checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode())).decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Device:
    """All that pycuda holds on one GPU. The plugins themselves own nothing there."""

    def __init__(self, ordinal: int) -> None:
        self.pycuda, self.driver = libraries()
        device = self.pycuda.Device(ordinal)
        self.context = device.retain_primary_context()
        self.architecture = "sm_{}{}".format(*device.compute_capability())
        self.function = functools.cache(self._load_function)
        self.partner = functools.cache(self._create_partner)

    def run(self, stream: int, launches: Sequence[Launch]) -> None:
        functions = [
            self.function(file, kernel, "".join("f" if type(a) is float else "q" for a in values))
            for file, kernel, _, values in launches
        ]
        # pycuda launches only on streams of its own, so the work forks to one and joins again.
        partner, event = self.partner(stream)
        self._order(stream, partner.handle, event)
        try:
            for function, (_, _, blocks, values) in zip(functions, launches, strict=True):
                function.prepared_async_call((blocks, 1), (THREADS, 1, 1), partner, *values)
        finally:
            self._order(partner.handle, stream, event)

    def _order(self, first: int, then: int, event: Any) -> None:
        _checked(self.driver.cuEventRecord(event, self.driver.CUstream(first)))
        _checked(self.driver.cuStreamWaitEvent(self.driver.CUstream(then), event, 0))

    def _load_function(self, file: str, kernel: str, signature: str) -> Any:
        code, name = compile_kernel(file, kernel, self.architecture)
        return self.pycuda.module_from_buffer(code).get_function(name).prepare(signature)

    def _create_partner(self, stream: int) -> tuple[Any, Any]:
        """One for each stream: a shared one would chain streams and leak into graph captures."""
        non_blocking = int(self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        untimed = int(self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self.pycuda.Stream(non_blocking), _checked(self.driver.cuEventCreate(untimed))


@functools.cache
def _device(ordinal: int) -> _Device:
    # pycuda can free things only on the thread that made them, which at exit may be gone.
    return never_freed(_Device(ordinal))


def never_freed(thing: T) -> T:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda.bindings returns a status, followed by any value."""
    if result[0]:
        raise PluginError(f"CUDA reported {result[0].name}")
    return result[-1]
