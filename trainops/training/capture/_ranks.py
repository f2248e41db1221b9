"""Keeps the ranks in step: NCCL wants all to capture together, and to replay the same capture."""

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private


class Ranks:
    """An exchange between the hosts, over gloo, so that none waits for its GPU."""

    def __init__(self, group: ProcessGroup, seconds: float) -> None:
        self._rank, self._size, self._seconds = group.rank(), group.size(), seconds
        self._members = dist.get_process_group_ranks(group)
        store = dist.PrefixStore("trainops/capture", group.get_group_store())
        self._gloo: Any = dist.ProcessGroupGloo(
            store, self._rank, self._size, timedelta(seconds=seconds)
        )
        self._pending: deque[torch.cuda.Event] = deque()
        self._watchdog: threading.Thread | None = None

    def gather(self, own: int) -> dict[int, int]:
        """Each rank's number, in log2(ranks) rounds. gloo's own all-gather takes one a rank."""
        numbers, held = torch.full((self._size,), own, device="cpu"), 1
        try:
            while held < self._size:
                count = min(held, self._size - held)
                sent = self._gloo.send([numbers[:count]], (self._rank - held) % self._size, 0)
                self._gloo.recv(
                    [numbers[held:][:count]], (self._rank + held) % self._size, 0
                ).wait()
                sent.wait()
                held += count
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self._members[self._rank]} lost another rank before a captured call. That "
                "one has died or makes other calls: every rank must make the same."
            ) from error
        return dict(zip(self._members, numbers.roll(self._rank).tolist(), strict=True))

    def await_replay(self) -> None:
        """No other watchdog sees a collective in a graph."""
        self._pending.append(torch.cuda.current_stream().record_event())
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=self._watch, daemon=True)
            self._watchdog.start()

    def _watch(self) -> None:
        since = time.monotonic()
        while time.monotonic() - since < self._seconds:
            time.sleep(0.25)
            while self._pending and self._pending[0].query():
                self._pending.popleft()
                since = time.monotonic()
            since = since if self._pending else time.monotonic()
        print(
            f"trainops: rank {self._members[self._rank]} waited over {self._seconds:.0f} s (the "
            "process group's timeout) for a replayed graph. Another rank has died.",
            file=sys.stderr,
            flush=True,
        )
        os.abort()  # the main thread is blocked inside CUDA, where no exception reaches it


_connected: weakref.WeakKeyDictionary[ProcessGroup, Ranks] = weakref.WeakKeyDictionary()


def ranks_of(groups: Sequence[ProcessGroup], device: torch.device) -> Ranks | None:
    """All that exchange in `groups`, or None if this rank is alone."""
    shared = [group for group in dict.fromkeys(groups) if group.size() > 1]
    if not shared:
        return None
    widest = max(shared, key=ProcessGroup.size)
    members = {rank for group in shared for rank in dist.get_process_group_ranks(group)}
    if len(members) > widest.size():
        assert dist.group.WORLD is not None
        widest = dist.group.WORLD
    if widest not in _connected:
        seconds = min(private.timeout_of(group, device) for group in shared)
        _connected[widest] = Ranks(widest, seconds)
    return _connected[widest]
