"""Statistics shared between the replica threads of nn.DataParallel.

The replicas of a layer meet in forward, and one of them runs a single autograd node for all. So
backward needs no meeting, which would deadlock when replicas share a device and its one thread.
"""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _extension
from ...runtime import _torch_private as private
from ..stages._arithmetic import update_running
from ._call import Call
from ._ops import run_together


class Replicable(nn.Module):
    """Lets the replicas that DataParallel makes of a layer find each other."""

    _team: tuple["Team", int] | None = None

    def _replicate_for_data_parallel(self) -> "Replicable":
        replica = super()._replicate_for_data_parallel()
        replica._team = _enlist(self, replica)
        return replica


def run(place: tuple["Team", int], call: Call) -> Tensor:
    if private.is_in_backward():
        raise NotImplementedError(
            "SyncBN cannot be checkpointed under DataParallel, whose replicas do not repeat "
            "their forward together. Use DistributedDataParallel."
        )
    team, index = place
    y, moments = team.normalise(index, call)
    if index == 0 and call.running.mean is not None:
        own = team.original
        buffers = own.running_mean, own.running_var, own.num_batches_tracked
        update_running(moments, *buffers, call.running.momentum)
    return y


class Team:
    """The replicas that one DataParallel call made of one layer."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self._replicas: list[weakref.ref[nn.Module]] = []
        self._meeting, self._arrived = threading.Condition(), 0
        self._arrivals: dict[int, tuple[Call, torch.cuda.Stream | None]] = {}
        self._outcome: Sequence[Tensor] | BaseException = ()

    def is_forming(self) -> bool:
        # replicate() makes all the replicas of a call first, and only then gives them weights.
        newest = self._replicas[-1]()
        return newest is not None and not hasattr(newest, "weight")

    def add(self, replica: nn.Module) -> int:
        self._replicas.append(weakref.ref(replica))
        return len(self._replicas) - 1

    def normalise(self, index: int, call: Call) -> tuple[Tensor, Tensor]:
        """This replica's y, and the moments of all."""
        stream = torch.cuda.current_stream(call.x.device) if call.x.is_cuda else None
        self._arrivals[index] = (call, stream)
        self._meet(index)
        if index == 0:
            try:
                self._outcome = self._run()
            except Exception as error:
                self._outcome = error
        self._meet(index)
        outcome = self._outcome
        # Lets go of the tensors, which would otherwise stay until the next step.
        self._meet(index)
        if index == 0:
            self._outcome = ()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[index], outcome[-1]

    def _run(self) -> Sequence[Tensor]:
        arrivals = [self._arrivals.pop(index) for index in range(len(self._replicas))]
        outputs, moments = run_together(*zip(*arrivals, strict=True))
        return *outputs, moments

    def _meet(self, index: int) -> None:
        with self._meeting:
            size, since = len(self._replicas), time.monotonic()
            complete = (self._arrived // size + 1) * size
            self._arrived += 1
            self._meeting.notify_all()
            while not self._meeting.wait_for(lambda: self._arrived >= complete, 0.05):
                since = time.monotonic() if _extension.is_loading() else since
                try:
                    _refuse_to_wait(index, time.monotonic() - since)
                except Exception:
                    self._arrivals.pop(index, None)
                    raise


def _refuse_to_wait(index: int, waited: float) -> None:
    """DataParallel reports the first replica's exception, so that must be the cause."""
    ended = list(private.replica_outcomes().values())
    for outcome in ended:
        if hasattr(outcome, "reraise"):
            outcome.reraise()
    if ended or waited > float(os.environ.get("TRAINOPS_REPLICA_TIMEOUT", 60)):
        raise RuntimeError(
            f"DataParallel replica {index} waited in vain for the others at a SyncBN layer. Every "
            "replica must run the same layers. If one is only slow, raise TRAINOPS_REPLICA_TIMEOUT "
            "(seconds, 60 by default)."
        )


# Not an attribute of the layer, so that copies and pickles of it never meet a team.
_latest_teams: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Team]] = weakref.WeakKeyDictionary()


def _enlist(original: nn.Module, replica: nn.Module) -> tuple[Team, int]:
    """The team of a new replica, and its place in it."""
    latest = _latest_teams.get(original)
    team = latest() if latest else None
    if team is None or not team.is_forming():
        team = Team(original)
        _latest_teams[original] = weakref.ref(team)
    return team, team.add(replica)
