"""Keeps the ranks in step: NCCL wants all to capture together, and to replay the same capture."""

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
from ...runtime._watchdog import watch


class Ranks:
    """An exchange between the hosts, over gloo, so that none waits for its GPU."""

    def __init__(self, group: ProcessGroup, used: list[ProcessGroup], device: torch.device) -> None:
        self._rank, self._size = group.rank(), group.size()
        seconds = min(private.timeout_of(each, device) for each in used)
        self._members = dist.get_process_group_ranks(group)
        store = dist.PrefixStore("trainops/capture", group.get_group_store())
        self._gloo: Any = dist.ProcessGroupGloo(
            store, self._rank, self._size, timedelta(seconds=seconds)
        )
        self._used, self._device = [weakref.ref(each) for each in used], device
        self._pending: deque[torch.cuda.Event] = deque()
        self._since = time.monotonic()
        self._is_watched = watch(used, device, self._waited, "a replayed graph")

    def gather(self, own: int) -> dict[int, int]:
        """Each rank's number, in log2(ranks) rounds. gloo's own all-gather takes one a rank."""
        groups = (group for reference in self._used if (group := reference()) is not None)
        if any(
            private.has_failed(group, self._device) for group in filter(private.is_alive, groups)
        ):
            raise RuntimeError(
                "a process group of this captured call has failed: a collective timed out, or a "
                "rank died. Make a new group, or restart from a checkpoint."
            )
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
        if self._is_watched:
            self._pending.append(torch.cuda.current_stream().record_event())

    def _waited(self) -> float:
        while self._pending and self._pending[0].query():
            self._pending.popleft()
            self._since = time.monotonic()
        self._since = self._since if self._pending else time.monotonic()
        return time.monotonic() - self._since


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
        _connected[widest] = Ranks(widest, shared, device)
    return _connected[widest]
