"""Decides for each call: replay, capture, rehearse, or just run it.

Calls are alike if their arguments' shapes and Python values, and all watched values, are equal.
The first of a kind runs as it is, the next two are rehearsals, and the fourth is captured.
"""

import itertools
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime import _torch_private as private
from ...runtime._extension import ExtensionError
from ._arguments import Arguments
from ._churn import Churn
from ._code import UserCode, obstacle
from ._graphs import Pool
from ._observer import OUTSIDE, Observer
from ._ranks import Ranks, ranks_of
from ._rehearsal import AS_TENSOR, Rehearsal, assignments
from ._watch import Watch

# What a rank offers in place of the number of a case that is ready. The lowest decides.
_EAGER, _EAGER_NEEDS_MEMORY, _FAIL = -1, -2, -3
_DDP_TIMED_STEPS = 11  # in these, DDP times itself with events that it waits for
_RECENT_WATCHES = 4
_OR_OUTSIDE = " If the step only writes it, do that in a function marked @trainops.uncaptured."
_WARM_UP, _OTHER_RANK = "warm-up", "another rank ran eagerly"


class CaptureError(RuntimeError):
    """With `strict=True`, a call cannot be captured. It has not run, on any rank."""


@dataclass
class CaptureStats:
    graphs: int = 0  # kinds of call that can be replayed now
    captures: int = 0
    replays: int = 0
    eager_steps: int = 0
    reasons: dict[str, int] = field(default_factory=Counter)  # of the eager steps


@dataclass
class Case:
    """What is known of one kind of call."""

    number: int
    obstacle: str
    held: Any  # whatever its key names by id
    calls: int = 0
    syncs_ddp: bool = False
    may_move_arguments: bool = False
    strikes: int = 0
    rehearsal: Rehearsal | None = None
    is_ready: bool = False


class Replay(Protocol):
    def __call__(self, arguments: Arguments) -> Any: ...


class Recorder(Protocol):
    """What differs between a step and a module."""

    def context(self, watch: Watch) -> Hashable:
        """What else a graph depends on."""

    def obstacle(self, watch: Watch, arguments: Arguments) -> str: ...

    def is_busy(self) -> bool:
        """Whether the last replay's memory is still in use."""

    def record(self, pool: Pool, watch: Watch, arguments: Arguments, seen: Rehearsal) -> Replay:
        """Runs the function's Python, and nothing else. Leaves the gradients as they were."""

    def forget(self) -> None: ...


class Director:
    def __init__(
        self,
        function: Callable[..., Any],
        roots: Mapping[str, Any],
        home: str,
        recorder: Recorder,
        strict: bool,
        max_graphs: int,
    ) -> None:
        if max_graphs < 1:
            raise ValueError(f"max_graphs must be 1 or more, not {max_graphs}.")
        self.stats = CaptureStats()
        self._function, self._roots, self._recorder = function, roots, recorder
        self._strict, self._max_graphs, self._user_code = strict, max_graphs, UserCode(home)
        self._watches: list[tuple[list[int], Watch]] = []
        self._cases: dict[Hashable, Case] = {}
        self._replays: dict[Hashable, Replay] = {}
        self._numbers, self._churn = itertools.count(), Churn()
        self._warned: set[str] = set()
        self._ddp_steps = 0
        self._ranks: Ranks | None = None
        self._pool: Pool | None = None
        self._generation = self._largest = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Any:
        arguments = Arguments(args, kwargs)
        watch = self._watch(arguments)
        case = self._case(watch, arguments, device)
        if self._pool is not None and self._pool.generation != self._generation:
            self._release()  # a process group was destroyed
        reason = case.obstacle or (_BUSY if self._recorder.is_busy() else "")
        offers = self._gather(self._offer(case, reason))
        kind = tuple(offers.values())
        if min(kind) >= 0 and kind not in self._replays:
            reason = self._capture(kind, case, watch, arguments, device)
        if reason or _FAIL in kind:
            self._complain(reason, offers)
        if kind not in self._replays:
            if _EAGER_NEEDS_MEMORY in kind:
                self._release()
            return self._run_eagerly(case, reason, watch, arguments, device)

        result = self._replays[kind](arguments)
        assert case.rehearsal is not None
        for name, value in case.rehearsal.assignments.items():
            watch.setters[name](value)
        self.await_replay()
        self.stats.replays += 1
        return result

    def await_replay(self) -> None:
        if self._ranks is not None:
            self._ranks.await_replay()

    def _watch(self, arguments: Arguments) -> Watch:
        objects = list(map(id, arguments.objects))
        for index, (given, watch) in enumerate(self._watches):
            if given == objects and watch.holds():
                self._watches.insert(0, self._watches.pop(index))
                return watch
        given_roots = {f"argument_{index}": x for index, x in enumerate(arguments.objects)}
        watch = Watch({**self._roots, **given_roots}, self._user_code)
        self._watches = [(objects, watch), *self._watches[: _RECENT_WATCHES - 1]]
        return watch

    def _case(self, watch: Watch, arguments: Arguments, device: torch.device) -> Case:
        context = self._recorder.context(watch), device, _settings()
        key = arguments.signature, watch.state, context
        case = self._cases.pop(key, None)
        if case is None:
            self._ranks = self._ranks or ranks_of(watch.groups, device)
            found = self._obstacle(watch, arguments, device)
            case = Case(next(self._numbers), found, None if found else (watch, arguments.objects))
            if len(self._cases) >= 4 * self._max_graphs:
                del self._cases[next(iter(self._cases))]
        self._cases[key] = case
        return case

    def _obstacle(self, watch: Watch, arguments: Arguments, device: torch.device) -> str:
        """What shows before the call runs."""
        given = zip(arguments.names(self._function), arguments.tokens, strict=True)
        values = {f"the argument {n}": t for n, t in given if t[0] is not Tensor or len(t) == 2}
        if name := self._churn.blame(values | watch.values, self.stats.replays):
            return obstacle(f"{name} keeps changing", watch.line_of(name), AS_TENSOR + _OR_OUTSIDE)
        if self._churn.owes("", self.stats.replays) > 2 * self._max_graphs:
            return self._too_many()
        if any("nccl" not in dist.get_backend_config(group) for group in watch.groups):
            return obstacle("it exchanges over a group without NCCL", "", "Use the nccl backend.")
        tensors = (*watch.leaves, *(x for x in arguments.tensors if not x.is_cpu))
        if any(tensor.device != device for tensor in tensors):
            return obstacle("it uses several devices", "", "Give each process one GPU.")
        if torch.is_inference_mode_enabled():
            return obstacle("it is called in inference mode", "", "Use torch.no_grad().")
        try:
            self._pool = (
                self._pool if self._pool and self._pool.device == device else self._new_pool(device)
            )
        except ExtensionError as error:
            return str(error)
        return watch.obstacle or self._recorder.obstacle(watch, arguments)

    def _new_pool(self, device: torch.device) -> Pool:
        self._release()
        self._generation = 0
        return Pool(device)

    def _too_many(self) -> str:
        fix = "Pad the batches to fewer shapes, the same on all ranks, or raise max_graphs."
        return obstacle(f"its calls need more than {self._max_graphs} graphs", "", fix)

    def _offer(self, case: Case, reason: str) -> int:
        if reason and self._strict:
            return _FAIL
        if case.is_ready and not reason:
            return case.number
        if not self._replays or self._pool is None or self._recorder.is_busy():
            return _EAGER
        # An eager step cannot use the graphs' memory, and capturing them again costs little. But
        # not where eager steps will keep coming, unless memory is short.
        if (
            not reason
            or torch.cuda.mem_get_info()[0] + self._cached() < self._pool.reserved_bytes()
        ):
            return _EAGER_NEEDS_MEMORY
        return _EAGER

    def _cached(self) -> int:
        assert self._pool is not None
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return unused - self._pool.reserved_bytes()

    def _gather(self, own: int) -> dict[int, int]:
        return {0: own} if self._ranks is None else self._ranks.gather(own)

    def _complain(self, reason: str, offers: dict[int, int]) -> None:
        if not reason:
            rank = min(offers, key=offers.__getitem__)
            reason = f"rank {rank} cannot capture it, and says why."
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        if self._strict:
            raise CaptureError(f"trainops cannot capture {name}: {reason}")
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"trainops runs {name} eagerly: {reason}", RuntimeWarning, stacklevel=4)

    def _capture(
        self, kind: Hashable, case: Case, watch: Watch, arguments: Arguments, device: torch.device
    ) -> str:
        """Returns why it failed, here or on another rank. Nothing has run either way."""
        if len(self._replays) >= self._max_graphs:
            return self._too_many()
        # Smaller tensors fit into the blocks of larger ones, so the largest batch must come first.
        size = sum(tensor.numel() for tensor in arguments.tensors)
        if any(self._gather(size > self._largest).values()):
            self._release()
        self._largest = max(self._largest, size)
        assert self._pool is not None and case.rehearsal is not None
        for ddp in watch.ddps:
            private.stop_ddp_timing(ddp)
        failure = ""
        try:
            self._replays[kind] = self._recorder.record(
                self._pool, watch, arguments, case.rehearsal
            )
        except Exception as error:
            failure = self._explain(error)
        made, lost = assignments(watch, self._watch(arguments))
        for name in made:
            watch.setters[name](watch.values[name][1])
        if lost or made != case.rehearsal.assignments:
            name = lost or next(iter(made), "other values")
            failure = failure or obstacle(f"it changes {name}", watch.line_of(name), OUTSIDE)
        failed = [rank for rank, offer in self._gather(bool(failure)).items() if offer]
        if failed:
            self._release()
            case.obstacle = failure or f"rank {failed[0]} could not capture it, and says why."
        else:
            self.stats.captures += 1
            self.stats.graphs = len(self._replays)
        return case.obstacle

    def _explain(self, error: Exception) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in frames
            if self._user_code.has_file(frame.f_code.co_filename, frame.f_globals["__name__"])
        ]
        cause = f"CUDA cannot record it: {str(error).strip().splitlines()[0].rstrip('.')}"
        return obstacle(cause, lines[-1] if lines else "", OUTSIDE)

    def _release(self) -> None:
        self._replays.clear()
        self._largest = 0
        self._recorder.forget()
        self.stats.graphs = 0
        if self._pool is not None:
            self._pool.release()
            self._generation = self._pool.generation

    def _run_eagerly(
        self, case: Case, reason: str, watch: Watch, arguments: Arguments, device: torch.device
    ) -> Any:
        self.stats.eager_steps += 1
        self.stats.reasons[reason or (_OTHER_RANK if case.is_ready else _WARM_UP)] += 1
        case.calls += 1
        waits_for_ddp = case.syncs_ddp and self._ddp_steps < _DDP_TIMED_STEPS
        on_cpu = [tensor for tensor in arguments.tensors if tensor.is_cpu]
        if reason or case.is_ready or case.calls == 1 or waits_for_ddp:
            result = self._function(*arguments.args, **arguments.kwargs)
        elif on_cpu and not case.may_move_arguments:
            with (observer := Observer(self._user_code, on_cpu)).seeing_ops():
                result = self._function(*arguments.args, **arguments.kwargs)
            case.obstacle, case.may_move_arguments = observer.argument_obstacle, True
        else:
            rehearsal = Rehearsal(watch, self._user_code)
            result = rehearsal.run(self._function, arguments, device)
            rehearsal.review(self._watch(arguments))
            self._judge(case, rehearsal)
        case.syncs_ddp = any(ddp.require_forward_param_sync for ddp in watch.ddps)
        self._ddp_steps += case.syncs_ddp
        return result

    def _judge(self, case: Case, rehearsal: Rehearsal) -> None:
        """One strike is forgiven: a library may compile or warn once."""
        found = rehearsal.obstacle
        if rehearsal.communicates and self._ranks is None and dist.get_world_size() > 1:
            fix = "Pass capture_step the model with its DistributedDataParallel around it."
            found = obstacle("it exchanges between ranks that it does not show", "", fix)
        if not found and case.rehearsal is not None:
            found = rehearsal.difference(case.rehearsal)
            case.is_ready = not found
        case.rehearsal = None if rehearsal.obstacle else rehearsal
        case.strikes += bool(found)
        if case.strikes == 2:
            case.obstacle, case.rehearsal, case.held = found, None, None


def _settings() -> Hashable:
    """torch's own switches that choose kernels."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
        matmul.fp32_precision,
    )


_BUSY = obstacle(
    "it is called again before the backward of its last call",
    "",
    "Join the inputs into one batch, or make calls that need no backward under torch.no_grad().",
)
