"""Long-lived worker processes that form a process group and run functions for the tests."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class RankError(AssertionError):
    pass


def _serve(rank, size, backend, store, timeout, log, connection):
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        if torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=timeout), world_size=size, rank=rank
    )
    gc.freeze()
    while True:
        function, args, kwargs = connection.recv()
        try:
            torch.manual_seed(0)
            connection.send((True, function(*args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class Ranks:
    """`run(function, *args)` calls a module-level function on every rank.

    The function asserts for itself or returns plain values. After a failure the next call starts
    new processes, since the old ones may be stuck in a collective. `log` is a file for their
    stderr, which capfd does not see. The death of a rank in `may_die` does not end the others.
    """

    def __init__(self, size, backend="gloo", timeout=120, log=None, may_die=()):
        self.size, self.backend, self.timeout, self.log = size, backend, timeout, log
        self.processes, self.connections, self.may_die = [], [], may_die

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, self.backend, f"{self.folder.name}/store", self.timeout)
            self.processes.append(context.Process(target=_serve, args=(*args, self.log, theirs)))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def run(self, function, *args, **kwargs):
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, args, kwargs))
        try:
            return self._collect()
        except BaseException:
            self.close()
            raise

    def _collect(self):
        results, waiting = {}, dict(zip(self.connections, range(self.size), strict=True))
        deadline = time.monotonic() + 300
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise RankError(f"ranks {sorted(waiting.values())} hang")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, results[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    if rank in self.may_die:
                        results[rank] = None
                        continue
                    raise RankError(f"rank {rank} died") from None
                if not succeeded:
                    raise RankError(f"rank {rank} failed:\n{results[rank]}")
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.connections = [], []
