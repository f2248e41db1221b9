"""Prepares a benchmark's rows side by side, since tracing and compiling take most of its time."""

import fcntl
import functools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import torch

VARIABLE = "TRAINOPS_BENCHMARK_JOBS"
Row = TypeVar("Row")


def side_by_side(jobs: Sequence[Callable[[], Row]]) -> list[Row]:
    """Each job times its steps inside `alone`."""
    if _width() == 1:
        return [_run(job) for job in jobs]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torchvision", "trainops"])
    with ProcessPoolExecutor(_width(), context, max_tasks_per_child=1) as pool:
        return list(pool.map(_run, jobs))


@contextmanager
def alone() -> Iterator[None]:
    """Inside, no other job on this machine runs, also of another benchmark."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    _lock("queue", fcntl.LOCK_SH)
    _lock("work", fcntl.LOCK_UN)
    _lock("work", fcntl.LOCK_EX)
    try:
        yield
    finally:
        _lock("work", fcntl.LOCK_UN)
        _lock("queue", fcntl.LOCK_UN)


def _run(job: Callable[[], Row]) -> Row:
    _lock("work", fcntl.LOCK_SH)
    try:
        print(f"\n{(row := job())}", file=sys.stderr, flush=True)  # the whole run takes minutes
        return row
    finally:
        _lock("work", fcntl.LOCK_UN)
        # While a process gives up its GPU, the others' calls to CUDA take up to twice as long.
        _lock("queue", fcntl.LOCK_EX)
        _lock("queue", fcntl.LOCK_UN)


def _width() -> int:
    return int(os.environ.get(VARIABLE, 1))


def _lock(name: str, operation: int) -> None:
    if _width() > 1:
        fcntl.flock(_lock_file(name), operation)


@functools.cache
def _lock_file(name: str) -> IO[str]:
    return Path(tempfile.gettempdir(), f"trainops-benchmarks-{os.getuid()}.{name}").open("a")
