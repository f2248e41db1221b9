"""Statistics shared between the replica threads of nn.DataParallel.

The replicas of a layer meet in forward, and one of them runs a single autograd node for all. So
backward needs no meeting, which would deadlock when replicas share a device and its one thread.
"""

import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...runtime import _extension
from ...runtime import _torch_private as private
from ..stages import _arithmetic
from ..stages._activations import choose_gate
from ..stages._settings import Settings
from . import _passes
from ._call import NO_UPDATE, Call

_TENSORS_A_PART = 5


class Replicable(nn.Module):
    """Lets the replicas that DataParallel makes of a layer find each other."""

    _team: tuple["Team", int] | None = None

    def _replicate_for_data_parallel(self) -> "Replicable":
        replica = super()._replicate_for_data_parallel()
        replica._team = _enlist(self, replica)
        return replica


def serves(call: Call) -> bool:
    return call.layer._team is not None and call.layer.sync


def run(call: Call) -> Tensor:
    if private.is_in_backward():
        raise NotImplementedError(
            "SyncBN cannot be checkpointed under DataParallel, whose replicas do not repeat "
            "their forward together. Use DistributedDataParallel."
        )
    team, index = call.layer._team
    part = _passes.ForwardPart(call.x, call.residual, call.settings(), call.mask)
    y, moments = team.normalise(index, part, call.group)
    if index == 0 and call.running is not NO_UPDATE:
        _arithmetic.update_running(moments, *team.original._running())
    return y


class Team:
    """The replicas that one DataParallel call made of one layer."""

    def __init__(self, original: nn.Module) -> None:
        self.original = original
        self._replicas: list[weakref.ref[nn.Module]] = []
        self._meeting, self._arrived = threading.Condition(), 0
        self._arrivals: dict[int, tuple[_passes.ForwardPart, torch.cuda.Stream | None]] = {}
        self._outcome: Sequence[Tensor] | BaseException = ()

    def is_forming(self) -> bool:
        # replicate() makes all the replicas of a call first, and only then gives them weights.
        newest = self._replicas[-1]()
        return newest is not None and not hasattr(newest, "weight")

    def add(self, replica: nn.Module) -> int:
        self._replicas.append(weakref.ref(replica))
        return len(self._replicas) - 1

    def normalise(
        self, index: int, part: _passes.ForwardPart, group: ProcessGroup | None
    ) -> tuple[Tensor, Tensor]:
        """This replica's y, and the moments of all."""
        stream = torch.cuda.current_stream(part.x.device) if part.x.is_cuda else None
        self._arrivals[index] = (part, stream)
        self._meet(index)
        if index == 0:
            try:
                self._outcome = self._run(group)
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

    def _run(self, group: ProcessGroup | None) -> Sequence[Tensor]:
        arrivals = [self._arrivals.pop(index) for index in range(len(self._replicas))]
        tensors = [t for part, _ in arrivals for t in (*part[:2], *part.settings[:2], part.mask)]
        options = arrivals[0][0].settings[2:]
        return _Joint.apply(group, [stream for _, stream in arrivals], options, *tensors)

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


@contextmanager
def _on_streams(streams: Sequence[torch.cuda.Stream | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for stream in reversed(streams):
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
        yield


class _Joint(torch.autograd.Function):
    """(x, residual, weight, bias, mask) for each replica -> y for each, then the moments."""

    @staticmethod
    def forward(
        ctx: Any, group: ProcessGroup | None, streams: Any, options: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        parts = [
            _passes.ForwardPart(x, residual, Settings(weight, bias, *options), mask)
            for x, residual, weight, bias, mask in _in_groups(tensors, _TENSORS_A_PART)
        ]
        with _on_streams(streams):
            results = _passes.forward(parts, group)
        saved: list[Tensor | None] = []
        for (x, residual, settings, mask), (y, moments) in zip(parts, results, strict=True):
            gate = choose_gate(y, residual, settings.activation)
            saved += [x, gate, moments, settings.weight, settings.bias, mask]
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(results[0][1])
        ctx.call = (group, streams, options, parts[0].residual is not None)
        return *(y for y, _ in results), results[0][1]

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        group, streams, options, has_residual = ctx.call
        parts = [
            _passes.BackwardPart(dy, x, gate, moments, Settings(weight, bias, *options), mask)
            for dy, (x, gate, moments, weight, bias, mask) in zip(
                dys[:-1], _in_groups(ctx.saved_tensors, _TENSORS_A_PART + 1), strict=True
            )
        ]
        with _on_streams(streams):
            results = _passes.backward(parts, group)
        gradients: list[Tensor | None] = [None, None, None]
        for part, (dx, dweight, dbias, dresidual) in zip(parts, results, strict=True):
            dresidual = part.dy if dresidual is None else dresidual
            gradients += [dx, dresidual if has_residual else None, dweight, dbias, None]
        return tuple(gradients)


def _in_groups(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]
