"""Memory for one call at a time. All graphs that are recorded in a lane overlap there."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from ..runtime import _extension
from ..runtime import _torch_private as private

Action = Callable[[], Any]
_SMALL_BYTES = 64 << 20
_HIGH, _LOW = -2, 0  # the priorities of a graph's main path, and of what runs aside


class Lane:
    """What does not depend on the device."""

    generator: torch.Generator

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recordings: dict[Any, Any] = {}  # by piece and kind of call
        self.user: Callable[[], Any] = _nobody  # a weak reference to the call that awaits backward

    def is_free(self) -> bool:
        return self.user() is None

    def vacate(self) -> None:
        self.user = _nobody

    def is_small(self) -> bool:
        """Whether its memory is not worth recording again for."""
        return False

    def release(self) -> None:
        """Gives the memory back."""
        self.recordings.clear()

    @staticmethod
    def stream_of(device: torch.device) -> Any:
        """Calls on different streams cannot share a lane. None if the caller is capturing."""
        raise NotImplementedError

    def capturing(self) -> Any:
        """A context in which nothing runs. It begins with a graph, and each `cut` begins one."""
        raise NotImplementedError

    def cut(self) -> Action | None:
        """What replays the graph so far, unless it is empty."""
        raise NotImplementedError

    def as_backward(self, record: Action) -> None:
        """Calls `record` right after a cut, on the thread that would run an eager backward."""
        record()

    def aside(self, *inputs: Tensor) -> AbstractContextManager[Any]:
        """What is recorded inside may run beside what follows, until `rejoin` or a cut."""
        return nullcontext()

    def rejoin(self) -> None:
        pass

    def borrowed(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping it from the next recording."""
        raise NotImplementedError

    def digests(self, tensors: Sequence[Tensor]) -> Tensor:
        """One number for the bytes of each. torch counts no write through `.data`."""
        raise NotImplementedError


def _nobody() -> None:
    return None


@functools.cache
def _ops() -> Any:
    _extension.check_architectures({torch.cuda.get_device_capability()})
    _extension.load(_extension.build("replay"))
    return torch.ops._trainops_replay


class CudaLane(Lane):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.generator = torch.cuda.default_generators[device.index]
        self._stream, self._side = (
            torch.cuda.ExternalStream(_ops().create_stream(device.index, priority), device)
            for priority in (_HIGH, _LOW)
        )
        self._read_aside: tuple[Tensor, ...] = ()  # whose memory must not be reused before `rejoin`
        self._pool = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lives as long as its graphs
        self._bytes = 0
        self._open: torch.cuda.CUDAGraph | None = None
        self._spent: list[torch.cuda.CUDAGraph] = []  # none may be destroyed during a capture

    def is_small(self) -> bool:
        return self._bytes < _SMALL_BYTES

    def release(self) -> None:
        self._bytes = 0
        if self._first is not None:
            torch.cuda.synchronize(self.device)  # the allocator would wait only for our stream
            super().release()
            self._first, self._pool = None, torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    @staticmethod
    def stream_of(device: torch.device) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(device).cuda_stream

    @contextmanager
    def capturing(self) -> Iterator[None]:
        if self._first is None:
            torch.cuda.empty_cache()  # what the eager calls used
        # Each capture resets the generator's offset on our stream, which replays also read.
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        with ExitStack() as stack:
            stack.callback(self._spent.clear)
            stack.callback(outer.wait_stream, self._stream)
            stack.enter_context(torch.cuda.stream(self._stream))
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            # An exception before a wait keeps CUDA itself out of its error state.
            stack.callback(_set_waits, torch.cuda.get_sync_debug_mode())
            _set_waits("error")
            stack.callback(self._close)
            self._begin()
            before = torch.cuda.memory_reserved(self.device)
            yield
            self._bytes += torch.cuda.memory_reserved(self.device) - before

    def cut(self) -> Action | None:
        graph = self._end()
        self._begin()
        return None if graph is None else graph.replay

    def as_backward(self, record: Action) -> None:
        """cuDNN keeps its plans for each thread, and cannot time new ones inside a graph."""

        def there(_: Tensor) -> None:
            try:  # a capture must end on the thread that began it
                self._begin()
                record()
            finally:
                self._close()

        self._end()
        with torch.enable_grad():
            end = (start := torch.empty(0, device=self.device, requires_grad=True)).view(0)
        end.register_hook(there)
        torch.autograd.grad(end, start, start.detach())

    @contextmanager
    def aside(self, *inputs: Tensor) -> Iterator[None]:
        self.rejoin()  # more at once would take more memory, and were no faster
        self._side.wait_stream(self._stream)
        self._read_aside = inputs
        with torch.cuda.stream(self._side):
            yield

    def rejoin(self) -> None:
        read, self._read_aside = self._read_aside, ()
        if read:
            self._stream.wait_stream(self._side)

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._first = self._first or graph
        self._spent.append(graph)
        # Data loaders and NCCL's watchdog call CUDA from threads of their own.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end(self) -> torch.cuda.CUDAGraph | None:
        assert self._open is not None
        with suppress(RuntimeError):  # of a capture that has failed, which its end reports
            self.rejoin()
        with warnings.catch_warnings(record=True, action="always") as said:
            self._open.capture_end()
        graph, self._open = self._open, None
        return None if any("Graph is empty" in str(w.message) for w in said) else graph

    def _close(self) -> None:
        try:
            if self._open is not None:
                self._end()
        except RuntimeError:
            # torch stops halfway: the allocator and the generator still believe in the capture.
            _ops().clear_error()
            with suppress(RuntimeError):
                private.stop_allocating_to_pool(self.device, self._pool)
            self._first, self._pool = None, torch.cuda.graph_pool_handle()
            self._begin()
            self._end()

    def borrowed(self, tensor: Tensor) -> Tensor:
        storage = private.storage_at(tensor.untyped_storage())
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def digests(self, tensors: Sequence[Tensor]) -> Tensor:
        return _ops().digests([tensor.detach() for tensor in tensors])


def _set_waits(mode: str | int) -> None:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)


LANES: dict[str, type[Lane]] = {"cuda": CudaLane}  # by the type of device
