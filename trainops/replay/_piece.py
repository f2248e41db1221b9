"""Decides for each call of a piece: replay it, record it first, or run it eagerly.

Calls are of one kind if their sizes, the addresses of what they read in place, and torch's modes
are equal. Dynamo has guarded all else.
"""

import functools
import math
import weakref
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..batchnorm.paths import _debug
from ..runtime import _torch_private as private
from ..runtime._extension import ExtensionError
from ._gradients import Buckets, buckets_of_running_ddp
from ._lanes import LANES, Lane
from ._node import Call
from ._recording import Demand, Layout, Recording
from ._split import Subgraph
from ._trial import modes, new_tensors, storage, try_out

WARM_UP, NO_GPU = "warm-up", "not on a GPU"
_MOST_TRIALS = 16  # calls that wait for a first backward
_MOST_LANES = 8  # calls that may wait for their backward together
_MOST_FAILURES = 3
_MOST_MOVES = 3  # an input whose address has changed so often is copied in
# In recordings, of which each takes as long as a few eager calls. Replays must pay for them.
_LOAN, _A_REPLAY_EARNS, _AN_EAGER_CALL_EARNS = 64, 1 / 4, 1 / 100
_REPEATED = "its backward is repeated, or asks for other gradients each time"
_CHANGING = "its sizes or its tensors change too often for recording them to pay"


class Owner(Protocol):
    @property
    def max_graphs(self) -> int: ...

    def note(self, reason: str, is_a_fault: bool = False) -> None:
        """Of each call: why it runs eagerly, or nothing."""


class Kind(NamedTuple):
    given: tuple[Any, ...]  # a layout for each tensor that is copied in, and the numbers
    addresses: bytes  # which, unlike a tuple, are hashed only once
    modes: tuple[Any, ...]

    def size(self) -> int:
        return sum(math.prod(each.shape) for each in self.given if isinstance(each, Layout))


class Piece:
    """`lanes` are shared with the pieces that stand at its place in the module's other graphs."""

    def __init__(self, subgraph: Subgraph, lanes: dict[Any, list[Lane]], owner: Owner) -> None:
        self.subgraph, self.obstacle, self.last = subgraph, subgraph.obstacle, "it has not run"
        self._lanes, self._owner = lanes, owner
        self._device: torch.device | None = None
        self._written: list[int] = []
        self._resident: list[int] = []  # the inputs that are read in place
        self._given: list[int] = []  # the others
        self._first: list[Any] = []
        self._addresses: tuple[int, ...] = ()
        self._placement = b""
        self._memory: set[int] | None = None  # which no input that is copied in may share
        self._moves: dict[int, int] = {}
        self._kinds: dict[Kind, None] = {}  # the most recent last
        self._demand, self._is_warm = Demand(), False
        self._calls = self._replays = self._misses = self._recordings = self._failures = 0
        self._credit, self._is_paused, self._records_unseen = float(_LOAN), False, True

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        reason = self.obstacle or _interference()
        if not reason and (self._calls < 2 or not self._is_warm):
            return self._warm_up(inputs)
        chosen = reason or self._choose(inputs)
        self.last = chosen if isinstance(chosen, str) else ""
        self._owner.note(self.last)
        if isinstance(chosen, str):
            self._credit = min(self._credit + _AN_EAGER_CALL_EARNS, max(self._credit, _LOAN))
            return self.subgraph.function(*inputs)
        self._replays += 1
        self._credit = min(self._credit + _A_REPLAY_EARNS, 2 * _LOAN)
        return Call(*chosen, inputs, self._written, self._miss).run()

    def _warm_up(self, inputs: Sequence[Any]) -> Sequence[Any]:
        tensors = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor)}
        self._calls += 1
        if self._calls > 1:
            outputs = self.subgraph.function(*inputs)
        else:
            for lane in self._free_lanes():  # a new graph seldom leaves the old one in use
                lane.release()
            outputs, self._written, self.obstacle = try_out(
                self.subgraph.function, inputs, self.subgraph.visible
            )
            self._device = next((x.device for x in tensors.values()), None)
            if self._device is None or self._device.type not in LANES:
                self.obstacle = self.obstacle or NO_GPU
            self._first = [weakref.ref(x) for x in tensors.values()]
        if self._calls == 2:
            self._resident = [
                place
                for (place, x), first in zip(tensors.items(), self._first, strict=True)
                if place in self.subgraph.fixed and (first() is x or isinstance(x, nn.Parameter))
            ]
            self._given = [place for place in range(len(inputs)) if place not in self._resident]
            self._kinds[self._kind(inputs)] = None
        made = [outputs[index] for index in new_tensors(inputs, outputs)]
        unused = {index for index, y in enumerate(made) if y.requires_grad}
        has_gradient = tuple(y.requires_grad for y in made)
        self._is_warm |= not unused or self._calls == _MOST_TRIALS
        # DDP makes its buckets anew after the first step.
        buckets = buckets_of_running_ddp() if self._calls > 1 else None
        see = functools.partial(self._see_backward, has_gradient, unused, set(), buckets)
        for index in () if self.obstacle else sorted(unused):
            made[index].register_hook(functools.partial(see, index))
        self.last = self.obstacle or WARM_UP
        self._owner.note(self.last)
        return outputs

    def _see_backward(
        self,
        has_gradient: tuple[bool, ...],
        unused: set[int],
        passes: set[int],
        buckets: Buckets | None,
        index: int,
        gradient: Any,
    ) -> None:
        if gradient is None:
            return
        unused.discard(index)
        used = tuple(has and i not in unused for i, has in enumerate(has_gradient))
        self._is_warm, self._demand = True, Demand(used if unused else None)
        passes.add(private.backward_id())
        if torch.is_grad_enabled():
            self._miss(None)
        elif len(passes) > 1 and not self.obstacle:
            self._give_up(_REPEATED)
        elif buckets is not None:
            buckets.learn_after_eager_backward()

    def _miss(self, demand: Demand | None) -> None:
        self._misses += 1
        if demand is None:
            self._give_up("its gradient is differentiated again")
        elif self._misses > 2 + self._replays // 8:
            self._give_up(_REPEATED)
        else:
            self._demand = demand

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self._make_room()
        for lane in (lane for lanes in self._lanes.values() for lane in lanes):
            for key in [key for key in lane.recordings if key[0] is self]:
                del lane.recordings[key]

    def _choose(self, inputs: Sequence[Any]) -> tuple[Lane, Recording] | str:
        assert self._device is not None
        if (stream := LANES[self._device.type].stream_of(self._device)) is None:
            return "it is inside another capture"
        kind = self._kind(inputs)
        if self._written and self._shares_memory(inputs):
            return "it writes to memory that two inputs share"
        lanes = self._lanes.setdefault((self._device, stream), [])
        free = [lane for lane in lanes if lane.is_free()]
        is_known = self._kinds.pop(kind, False) is None
        self._kinds[kind] = None
        if len(self._kinds) > 8 * self._owner.max_graphs:
            del self._kinds[next(iter(self._kinds))]
        for lane in free:
            recording = lane.recordings.get((self, kind))
            if recording is not None and recording.demand == self._demand:
                return self._unless_hooked(lane, recording, inputs)
        if not free and len(lanes) == _MOST_LANES:
            return f"{_MOST_LANES} of its calls are waiting for their backward"
        if reason := self._why_not_record(is_known):
            self._make_room()
            return reason
        try:
            if not free:
                lanes.append(LANES[self._device.type](self._device))
            lane = free[0] if free else lanes[-1]
            return self._unless_hooked(lane, self._record(lane, kind, inputs), inputs)
        except Exception as error:
            # A library may need an eager call first, as cuDNN does to time its kernels.
            self._failures += is_known
            if self._failures < _MOST_FAILURES and not isinstance(error, ExtensionError):
                self._records_unseen &= is_known
                return WARM_UP
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self._give_up(f"CUDA cannot record it: {cause}")
            self._owner.note(self.describe(self.obstacle), is_a_fault=True)
            return self.obstacle

    def _kind(self, inputs: Sequence[Any]) -> Kind:
        if (addresses := self._addresses_in(inputs)) != self._addresses:
            for place, now, then in zip(self._resident, addresses, self._addresses, strict=False):
                self._moves[place] = self._moves.get(place, 0) + (now != then)
            self._resident = [p for p in self._resident if self._moves.get(p, 0) < _MOST_MOVES]
            self._memory = None
            self._given = sorted(set(range(len(inputs))).difference(self._resident))
            self._addresses = self._addresses_in(inputs)
            self._placement = array("Q", self._addresses).tobytes()
        values = (inputs[place] for place in self._given)
        given = tuple([Layout.of(x) if isinstance(x, Tensor) else x for x in values])
        return Kind(given, self._placement, modes())

    def _addresses_in(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, map(inputs.__getitem__, self._resident)))

    def _shares_memory(self, inputs: Sequence[Any]) -> bool:
        staged = {p: storage(inputs[p]) for p in self._given if isinstance(inputs[p], Tensor)}
        if self._memory is None:
            others = self._written if staged.keys().isdisjoint(self._written) else self._resident
            self._memory = {storage(inputs[place]) for place in others}
        own = set(staged.values())
        return len(own) < len(staged) or not own.isdisjoint(self._memory)

    def _unless_hooked(
        self, lane: Lane, recording: Recording, inputs: Sequence[Any]
    ) -> tuple[Lane, Recording] | str:
        has_turns = recording.groups and not self.subgraph.has_quiet_hooks
        if has_turns and private.have_hooks(list(map(inputs.__getitem__, recording.leaves))):
            return "a parameter has a hook, which may need its turn among the exchanges"
        return lane, recording

    def _why_not_record(self, is_known: bool) -> str:
        if self._credit < 1 and not self._is_paused:
            self._owner.note(self.describe(_CHANGING), is_a_fault=True)
        self._is_paused = self._credit < (_LOAN / 2 if self._is_paused else 1)
        if self._is_paused:
            return _CHANGING
        # An eager call needs memory beside the lanes, so once replays pay, none is made. But
        # cuDNN cannot time its kernels inside a graph.
        is_ready = self._replays >= 4 and self._records_unseen
        return "" if is_known or (is_ready and not torch.backends.cudnn.benchmark) else WARM_UP

    def _record(self, lane: Lane, kind: Kind, inputs: Sequence[Any]) -> Recording:
        """Smaller tensors fit into the memory of larger ones, so the largest kind comes first."""
        own = [each for piece, each in lane.recordings if piece is self]
        if own and not lane.is_small() and kind.size() > max(each.size() for each in own):
            lane.release()
            own = []
        alike = [each for each in self._kinds if each[1:] == kind[1:] and not own]
        for each in dict.fromkeys([max([kind, *alike], key=Kind.size), kind]):
            template = list(inputs)
            for place, value in zip(self._given, each.given, strict=True):
                template[place] = value
            self._credit -= 1
            arguments = self.subgraph, template, self._written, self._demand
            lane.recordings[self, each] = Recording(lane, *arguments)
            self._recordings += 1
        if len(own) >= self._owner.max_graphs:
            unused = next((each for each in self._kinds if each in own), own[0])
            del lane.recordings[self, unused]
        return lane.recordings[self, kind]

    def _free_lanes(self) -> list[Lane]:
        return [lane for lanes in self._lanes.values() for lane in lanes if lane.is_free()]

    def _make_room(self) -> None:
        """For an eager call."""
        for lane in self._free_lanes():
            if not lane.is_small() and any(piece is self for piece, _ in lane.recordings):
                lane.release()

    def count_recordings(self) -> tuple[int, int]:
        """Those that it has, and all that it has made."""
        lanes = [lane for lanes in self._lanes.values() for lane in lanes]
        return sum(key[0] is self for lane in lanes for key in lane.recordings), self._recordings

    def describe(self, reason: str | None = None) -> str:
        reason = self.last if reason is None else reason
        ops, line = self.subgraph.ops, self.subgraph.line
        name = " from ".join(filter(None, [f"{ops} ops" if ops else "", line]))
        outcomes = {"": "replayed", NO_GPU: "would be replayed on a GPU"}
        return f"{name}: {outcomes.get(reason, f'eager, since {reason}')}"


def _interference() -> str:
    if private.has_saved_tensor_hooks() or private.is_in_backward():
        return "it runs under a checkpoint or inside a backward"
    return "TRAINOPS_DEBUG is set" if _debug.enabled else ""
