"""Records the ops of an eager step, and notes what it does that a replay would not."""

import inspect
import logging
import pickle
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...runtime import _torch_private as private
from ...runtime._callers import callers
from ...runtime._torch_private import pytree
from ._code import UserCode, obstacle
from ._snapshot import is_plain, token

WAITS = "called a synchronizing CUDA operation"
OUTSIDE = "Do that outside the step, or in a function marked @trainops.uncaptured."
_DRAW_OUTSIDE = "Draw it outside the step and pass it in a tensor, or draw it on the GPU."


class Observer:
    def __init__(self, user_code: UserCode, cpu_arguments: Sequence[Tensor] = ()) -> None:
        self.ops: list[Hashable] = []
        self.lines: list[str] = []
        self.obstacle = ""
        self.argument_obstacle = ""  # why `cpu_arguments` cannot be moved to the GPU beforehand
        self.communicates = False
        self.draw_line = ""  # where the user's code names something random
        # By address: what the step read and did not make, with the line.
        self.sources: dict[int, tuple[weakref.ref[Any], str]] = {}
        self.leaves: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._user_code, self._thread, self._is_paused = user_code, threading.get_ident(), False
        self._arguments = {address(tensor) for tensor in cpu_arguments}
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._made_on_gpu: weakref.WeakSet[Any] = weakref.WeakSet()

    def seeing_ops(self) -> AbstractContextManager[None]:
        return private.dispatching_to(self._run)

    def note(self, cause: str, fix: str, line: str | None = None) -> None:
        is_ours = threading.get_ident() == self._thread or private.is_in_backward()
        if is_ours and not self._is_paused and not self.obstacle:
            self.obstacle = obstacle(cause, self._user_code.line() if line is None else line, fix)

    def record(self, name: Hashable, values: Sequence[Any]) -> None:
        self.ops.append((name, *map(_described, values)))
        self.lines.append(self._user_code.line())

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if not self._is_paused:
            values = pytree.tree_leaves((args, kwargs))
            self.record(op, values)
            self._follow(op, _tensors(values), _tensors(pytree.tree_leaves(result)))
        return result

    def _follow(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        line, name = self.lines[-1], str(op)
        self.communicates |= "c10d" in name
        on_gpu = any(not tensor.is_cpu for tensor in (*inputs, *outputs))
        is_copy = name.startswith(("aten._to_copy", "aten.copy_"))
        is_view = getattr(op, "is_view", False)
        for tensor in inputs:
            storage = tensor.untyped_storage()
            if storage not in self._made:
                self.sources.setdefault(storage.data_ptr(), (weakref.ref(storage), line))
                if tensor.requires_grad and tensor.is_leaf:
                    self.leaves.setdefault(id(tensor), (weakref.ref(tensor), line))
            if not tensor.is_cpu or storage in self._made_on_gpu:
                continue
            is_moved = on_gpu and (is_copy or tensor.dim() == 0)
            keeps_values = (is_view and "detach" not in name) or "pin" in name
            if storage.data_ptr() in self._arguments and not (is_moved or keeps_values):
                cause, fix = "it computes on the CPU", "Move the argument to the GPU first."
                self.argument_obstacle = self.argument_obstacle or obstacle(cause, line, fix)
            if on_gpu and tensor.dim() == 0 and not is_copy:
                self.record("scalar", [tensor.item()])
        if on_gpu and is_copy and any(tensor.is_cpu for tensor in (*inputs, *outputs)):
            fix = "Pass data in as an argument, and keep the rest on the GPU."
            self.note("it copies between the CPU and the GPU", fix)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if all(storage is not other.untyped_storage() for other in inputs) or "lift" in name:
                self._made.add(storage)
                if on_gpu:
                    self._made_on_gpu.add(storage)
            elif tensor.is_cpu and not is_view and storage not in self._made and tensor.numel():
                self.note("it changes a tensor on the CPU", OUTSIDE)

    @contextmanager
    def watching(self, clocks: Sequence[tuple[Any, Callable[[Any], None]]] = ()) -> Iterator[None]:
        """`clocks` come with what sets the variable that holds each."""
        with ExitStack() as stack:
            for clock, put in clocks:
                put(partial(self._read_clock, clock))
                stack.callback(put, clock)
            stack.enter_context(self._noting_waits())
            stack.enter_context(self._noting_output())
            stack.enter_context(register_optimizer_step_pre_hook(self._note_optimizer))
            self._draws = _random_states()
            with self.seeing_ops():
                yield
            self._note_draws()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._note_draws()
        self._is_paused = True
        try:
            yield
        finally:
            self._draws = _random_states()
            self._is_paused = False

    def _note_draws(self) -> None:
        was_paused, self._is_paused = self._is_paused, True
        drawn = [name for name, state in _random_states().items() if state != self._draws[name]]
        self._is_paused = was_paused
        if drawn:
            self.note(f"it draws a random number from {drawn[0]}", _DRAW_OUTSIDE, self.draw_line)

    def _read_clock(self, clock: Callable[[], float]) -> float:
        module, frame = next(caller for caller in callers() if caller[0] != __name__)
        if self._user_code.has_file(frame.f_code.co_filename, module):
            self.note("it reads the clock", OUTSIDE)
        return clock()

    def _note_optimizer(self, optimizer: object, *_: object) -> None:
        fix = "Pass it to capture_step, and call it as optimizer.step()."
        self.note(f"it steps {type(optimizer).__name__} in a way that cannot be followed", fix)

    @contextmanager
    def _noting_waits(self) -> Iterator[None]:
        def show(message: Any, *details: Any) -> None:
            if WAITS not in str(message):
                with self.paused():
                    others(message, *details)
            elif _is_running("trainops.head"):
                self.note(
                    "the head waits for the GPU", "Give the ShardedClassifier a max_batch_size."
                )
            else:
                self.note("it waits for the GPU, as .item(), print and `if tensor` do", OUTSIDE)

        with warnings.catch_warnings(), waits_are("warn"):
            others, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
            warnings.filterwarnings("always", WAITS)
            yield

    @contextmanager
    def _noting_output(self) -> Iterator[None]:
        def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
            self.note("it logs", OUTSIDE)
            return factory(*args, **kwargs)

        def note() -> None:
            self.note("it prints", OUTSIDE)

        factory = logging.getLogRecordFactory()
        logging.setLogRecordFactory(make_record)
        try:
            with redirect_stdout(_Tap(sys.stdout, note)), redirect_stderr(_Tap(sys.stderr, note)):  # type: ignore[type-var]
                yield
        finally:
            logging.setLogRecordFactory(factory)


class _Tap:
    def __init__(self, stream: Any, note: Callable[[], None]) -> None:
        self._stream, self._note = stream, note

    def write(self, text: str) -> int:
        self._note()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def waits_are(mode: str) -> Iterator[None]:
    """Makes each wait for the GPU a "warn" or an "error"."""
    if not torch.cuda.is_initialized():
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    """Those that have memory of their own."""
    dense = (v for v in values if isinstance(v, Tensor) and v.layout == torch.strided)
    return [tensor for tensor in dense if not private.has_python_dispatch(tensor)]


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.layout == torch.strided and value.storage_offset()
    return repr(token(value)) if is_plain(value) else type(value)  # so that NaN equals NaN


def _random_states() -> dict[str, Any]:
    return {
        "Python's `random`": random.getstate(),
        "`numpy.random`": pickle.dumps(np.random.get_state()),
        "torch's generator for the CPU": torch.get_rng_state().tolist(),
    }


def _is_running(package: str) -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None
