"""Ends a wait for a rank that is gone. torch's own watchdog sees only what torch has queued."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import _torch_private as private

_IGNORE, _ABORT_GROUP = "0", "2"  # values of TORCH_NCCL_ASYNC_ERROR_HANDLING


def watch(
    groups: list[ProcessGroup],
    device: torch.device,
    waited: Callable[[], float],
    awaited: Callable[[], str],
) -> bool:
    """Acts as torch would once `waited()` seconds are over a group's present timeout.

    Returns False where the user has switched that off.
    """
    handling, stop = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"), threading.Event()

    def run() -> None:
        while not stop.wait(0.25) and all(map(private.is_alive, groups)):
            timeout = min(private.timeout_of(group, device) for group in groups)
            if waited() > timeout:
                print(
                    f"trainops: rank {dist.get_rank()} waited over {timeout:.0f} s (the process "
                    f"group's timeout) for {awaited()}. Another rank has died or runs other "
                    "layers; TRAINOPS_DEBUG=1 names each rank's layer.",
                    file=sys.stderr,
                    flush=True,
                )
                if handling != _ABORT_GROUP:
                    os.abort()  # no exception reaches a thread that is blocked inside CUDA
                for group in groups:
                    group.abort()
                return

    if handling != _IGNORE:
        (thread := threading.Thread(target=run, daemon=True)).start()
        # A daemon thread that is inside torch when Python ends aborts the process.
        atexit.register(thread.join)
        atexit.register(stop.set)
    return handling != _IGNORE
