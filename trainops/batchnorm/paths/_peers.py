"""Whether a group exchanges through peer memory. It must first beat NCCL on this very machine."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime._subgroups import running_kernel
from ._native import native_op

VARIABLE = "TRAINOPS_EXCHANGE"
MOST_RANKS = 16  # as in csrc/batchnorm/peers.h
_WIDTHS = 3, 256, 2048, 5000  # the last is wider than a mailbox
_TIMED_WIDTH, _TIMED, _ROUNDS = 512, 20, 2
_PATIENCE, _PATIENCE_IF_FORCED = 0.5, 60.0  # seconds for the messages to arrive


class Choice(NamedTuple):
    handle: int | None  # with a mailbox, if it is taken
    reason: str


class _Refusal(Exception):
    """All ranks raise it together."""


def choose(group: ProcessGroup, nccl: int | None, device: torch.device) -> Choice:
    """A collective. `nccl` is the group's other exchange, if this rank has one."""
    wish = os.environ.get(VARIABLE, "")
    if wish not in ("", "peer", "nccl"):
        raise ValueError(
            f"{VARIABLE} must be peer or nccl, not {wish!r}. Unset it to have both tried."
        )
    try:
        if group.size() > MOST_RANKS:
            raise _Refusal(f"peer memory serves at most {MOST_RANKS} ranks")
        wishes, machines, handles = zip(
            *_gather(group, (wish, running_kernel(), nccl)), strict=True
        )
        if len(set(wishes)) > 1:
            raise ValueError(f"{VARIABLE} differs between the ranks. Set it alike on all.")
        if wish == "nccl":
            raise _Refusal(f"{VARIABLE} asks for it")
        if len(set(machines)) > 1:
            raise _Refusal("the group spans machines")
        if nccl is None or None in handles:
            raise _Refusal("a rank has no kernels, or cannot call NCCL by itself")
        if group.size() == 1 and not wish:
            raise _Refusal("one rank has nothing to send")
        return _try_out(group, nccl, device, bool(wish))
    except _Refusal as refusal:
        if wish == "peer":
            raise RuntimeError(f"{VARIABLE}=peer, but {refusal}. Unset it to use NCCL.") from None
        return Choice(None, str(refusal))


def _try_out(group: ProcessGroup, nccl: int, device: torch.device, is_forced: bool) -> Choice:
    def opened() -> tuple[int, list[int]]:
        handle = native_op("open_mailbox")(nccl)
        return handle, native_op("mailbox_address")(handle)

    own = _on_all(group, "could not share its memory", opened)
    peer, addresses = own[group.rank()][0], [address for _, address in own]
    _on_all(group, "could not map another's memory", native_op("connect_mailbox"), peer, addresses)
    trial = _Trial(group.rank(), peer, device, _PATIENCE_IF_FORCED if is_forced else _PATIENCE)
    expected = trial.results(nccl)  # NCCL connects in its first calls, which takes long
    _on_all(group, "could not use NCCL", torch.cuda.current_stream().synchronize)
    _on_all(group, "failed the trial of peer memory", trial.check, expected)
    if is_forced:
        return Choice(peer, f"{VARIABLE} asks for it")
    rounds = []
    for _ in range(_ROUNDS):  # NCCL's calls must match, so the ways take turns between agreements
        seconds, total = trial.time(nccl)
        of_nccl = _gather(group, seconds)
        of_peers = _on_all(group, "failed the trial of peer memory", trial.time_and_check, total)
        rounds.append((of_peers, of_nccl))
    ours, theirs = torch.tensor(rounds, device="cpu").amin(0)
    times = f"{1e6 * ours.max():.1f} us an exchange, and NCCL {1e6 * theirs.max():.1f}"
    if not (ours < theirs).all():
        raise _Refusal(f"peer memory was not faster on every rank: it took {times}")
    return Choice(peer, f"it took {times}")


class _Trial:
    def __init__(self, rank: int, peer: int, device: torch.device, patience: float) -> None:
        self._peer, self._patience = peer, patience
        draws = torch.Generator().manual_seed(rank)
        options: Any = {"generator": draws, "dtype": torch.float64, "device": "cpu"}
        rows = [torch.rand(1 + 2 * width, **options) for width in (*_WIDTHS, _TIMED_WIDTH)]
        for row in rows:
            row[0] = 2 + rank
        *self._rows, self._timed = (row.to(device) for row in rows)

    def results(self, handle: int) -> list[Tensor]:
        share = native_op("share")
        return [share(row, handle, are_sums) for are_sums in (False, True) for row in self._rows]

    def check(self, expected: list[Tensor]) -> None:
        found, count = self.results(self._peer), len(self._rows)
        self._wait()
        if not all(map(torch.equal, found[:count], expected)):
            raise RuntimeError("its moments differ from NCCL's")
        _check_sums(torch.cat(found[count:]), torch.cat(expected[count:]))

    def time(self, handle: int) -> tuple[float, Tensor]:
        """Seconds for an exchange, once a first has brought the ranks together."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")
        total = native_op("add_up_repeatedly")(self._timed, handle, 1)
        start.record()
        total = native_op("add_up_repeatedly")(total, handle, _TIMED)
        end.record()
        self._wait() if handle == self._peer else end.synchronize()
        return 1e-3 * start.elapsed_time(end) / _TIMED, total

    def time_and_check(self, expected: Tensor) -> float:
        seconds, total = self.time(self._peer)
        _check_sums(total, expected)
        return seconds

    def _wait(self) -> None:
        stream, deadline = torch.cuda.current_stream(), time.monotonic() + self._patience
        while not stream.query():
            if time.monotonic() > deadline:
                native_op("stop_waits")(self._peer)
                stream.synchronize()
                raise RuntimeError(f"its messages took over {self._patience} s")
            time.sleep(1e-4)


def _check_sums(found: Tensor, expected: Tensor) -> None:
    """NCCL adds in another order."""
    if not torch.allclose(found, expected, rtol=1e-12, atol=0):
        raise RuntimeError("its sums differ from NCCL's")


def _on_all(group: ProcessGroup, failure: str, step: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's result of `step`, unless it fails on any."""
    try:
        own = step(*args), ""
    except RuntimeError as error:
        own = None, str(error).partition("\n")[0]
    results = _gather(group, own)
    for rank, (_, cause) in zip(dist.get_process_group_ranks(group), results, strict=True):
        if cause:
            raise _Refusal(f"rank {rank} {failure}: {cause}")
    return [result for result, _ in results]


def _gather(group: ProcessGroup, value: Any) -> list[Any]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return values
