"""Records CUDA graphs that share one pool of memory, and recovers when a capture fails."""

import atexit
import functools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ...runtime import _extension
from ...runtime import _torch_private as private
from ._observer import waits_are

Graph = torch.cuda.CUDAGraph


@functools.cache
def extension() -> Any:
    _extension.load(_extension.build("capture"))
    return torch.ops._trainops_capture


class Pool:
    """One graph's scratch memory is another's results. So read those before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.ExternalStream(extension().create_stream(device.index), device)
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[Graph] = []  # also the empty ones: the last to go takes the pool along
        self._open: Graph | None = None
        self.generation = 0
        _pools().add(self)

    def release(self) -> None:
        """Gives the memory back. No graph may be replayed afterwards."""
        if self._graphs:
            torch.cuda.synchronize(self.device)
            for graph in self._graphs:
                graph.reset()
            self._graphs, self._handle = [], torch.cuda.graph_pool_handle()
            self.generation += 1
            torch.cuda.empty_cache()

    def reserved_bytes(self) -> int:
        return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(self._handle))

    @contextmanager
    def recording(self, leaves: Sequence[Tensor]) -> Iterator[None]:
        """Inside, nothing runs on the GPU. `cut` ends each graph."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # what the eager steps used
        with ExitStack() as stack:
            # Each `begin` resets the generator's offset on our stream. No replay may overtake it.
            stack.callback(self._stream.synchronize)
            stack.callback(extension().accumulate_on_current_stream, leaves)
            stack.enter_context(torch.cuda.stream(self._stream))
            extension().accumulate_on_current_stream(leaves)
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self._abandon)
            # An exception before the wait keeps CUDA itself out of its error state.
            stack.enter_context(waits_are("error"))
            self.begin()
            yield

    def begin(self) -> None:
        self._graphs.append(Graph())
        # Data loaders and NCCL's watchdog call CUDA from threads of their own.
        self._graphs[-1].capture_begin(self._handle, capture_error_mode="thread_local")
        self._open = self._graphs[-1]

    def cut(self) -> Graph | None:
        """The graph since `begin`, unless it is empty."""
        assert self._open is not None
        with warnings.catch_warnings(record=True, action="always") as said:
            self._open.capture_end()
        graph, self._open = self._open, None
        return None if any("Graph is empty" in str(w.message) for w in said) else graph

    def _abandon(self) -> None:
        if self._open is None:
            return
        try:
            self.cut()
        except RuntimeError:
            # torch stops halfway: the allocator and the generator still believe in the capture.
            extension().clear_error()
            with suppress(RuntimeError):
                private.stop_allocating_to_pool(self.device, self._handle)
            self._handle = torch.cuda.graph_pool_handle()
            self.begin()
            self.cut()


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from later graphs. Valid until the pool is released."""
    storage = private.storage_at(tensor.untyped_storage())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def _pools() -> weakref.WeakSet[Pool]:
    """NCCL does not let go of a communicator while a graph that uses it lives: it would hang."""
    pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def release_all(_: object = None) -> None:
        for pool in list(pools):
            pool.release()

    private.before_group_ends(release_all, ["shutdown"])
    atexit.register(release_all)
    return pools
