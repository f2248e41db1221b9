"""A replayed call, and the autograd node that stands for it.

A backward that was not recorded, such as a second one or one under `create_graph`, computes the
call again eagerly: from its inputs, its random state and what its exchanges received.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..batchnorm.paths._replayed import handing_over, skip_unused, skips_unused
from ..runtime import _torch_private as private
from ..runtime._groups import has_ranks
from . import _gradients
from ._lanes import Lane
from ._recording import Demand, Recording, copies_of

_AGREEMENT = timedelta(seconds=60)
_agreements: Counter[str] = Counter()  # by the name of the group


class Call:
    """`on_miss` is told what a backward asked for that was not recorded; None for a derivative."""

    def __init__(
        self,
        lane: Lane,
        recording: Recording,
        inputs: Sequence[Any],
        written: Sequence[int],
        on_miss: Callable[[Demand | None], None],
    ) -> None:
        self.lane, self.recording, self.inputs = lane, recording, inputs
        self.written, self.on_miss = written, on_miss

    def run(self) -> list[Any]:
        recording, device = self.recording, self.lane.device.type
        if any(recording.has_gradient):
            self.random_state = self.lane.generator.get_state()
            self.autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            self.before, self.received = recording.before, recording.received
            self.digests = recording.digests
            self.buckets = _gradients.buckets_for_a_replay()
            self.sources = list(map(self.inputs.__getitem__, recording.differentiable))
            self.lane.user = weakref.ref(self)
            outputs = private.bare_apply(_Replayed)(self, *self.sources)
            self.visits: set[tuple[int, int]] | None = None
            if has_ranks():
                self.visits = set()
                outputs = [
                    _Visited.apply(y, index, self.visits) if y.requires_grad else y
                    for index, y in enumerate(outputs)
                ]
            self.versions, self.addresses = self._versions(), self._addresses()
        else:
            with torch.no_grad():
                outputs = self.forward()
        values = [*self.inputs, *outputs, *recording.values]
        return [values[place] for place in recording.results]

    def _versions(self) -> list[int]:
        return list(map(private.version, map(self.inputs.__getitem__, self.recording.saved)))

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, map(self.inputs.__getitem__, self.recording.saved)))

    def forward(self) -> tuple[Tensor, ...]:
        recording, inputs = self.recording, self.inputs
        for place, own in recording.staged.items():
            _once(own).copy_(_once(inputs[place]))
        for action in recording.forward:
            action()
        for place in recording.written_back:
            _once(inputs[place].data).copy_(_once(recording.staged[place]))
        if self.written:
            torch.autograd.graph.increment_version([inputs[place] for place in self.written])
        return tuple([y.clone() for y in recording.outputs])

    def visited_without_gradient(self, upstream: Sequence[Any]) -> list[int]:
        """As under `find_unused_parameters`. Eagerly the layers before them then exchange zeros."""
        if not self.visits or skips_unused():
            return []
        task = private.backward_id()
        return [i for i, g in enumerate(upstream) if g is None and (task, i) in self.visits]

    def backward(self, upstream: Sequence[Any], idle: list[int], edges: Any) -> list[Tensor | None]:
        recording, used = self.recording, tuple([g is not None for g in upstream])
        idle = idle if recording.groups else []
        if not (any(used) or idle):
            return [None] * len(self.sources)
        is_plain = private.wants_all_gradients()
        needed = None if is_plain else tuple(private.will_run(node) for node, _ in edges)
        demand = Demand(
            None if used == recording.has_gradient else used,
            None if needed is None or all(needed) else needed,
        )
        for place in compress(recording.saved, map(ne, self._versions(), self.versions)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(self.inputs[place].shape)}, which a "
                "captured module read."
            )
        is_recorded = (
            self.lane.user() is self
            and demand == recording.demand
            and not idle
            and not torch.is_grad_enabled()
            and all(g is None or private.has_storage(g) for g in upstream)
            and self._addresses() == self.addresses
        )
        if not is_recorded:
            self.on_miss(None if torch.is_grad_enabled() else recording.demand if idle else demand)
            return self._compute_again(upstream, idle, demand)
        for index, own in recording.upstream.items():
            own.copy_(upstream[index])
        self._leave_lane(may_return=demand != Demand() or private.keeps_graph())
        for action in recording.backward:
            action()
        if is_plain:
            found = _gradients.accumulate(self.sources, recording.gradients, self.buckets)
        else:
            found = _gradients.copied(len(self.sources), recording.gradients)
        for index, (rows, values) in recording.sparse_gradients.items():
            parts = rows.clone(), values.clone(), self.sources[index].shape
            found[index] = torch.sparse_coo_tensor(*parts, check_invariants=False)
        return found

    def _changed(self) -> set[int]:
        """The inputs that no longer hold what forward read."""
        if self.digests is None:
            return set()
        now = self.lane.digests([self.inputs[place] for place in self.recording.guarded])
        return set(compress(self.recording.guarded, (now != self.digests).tolist()))

    def _leave_lane(self, may_return: bool) -> None:
        if self.lane.user() is not self:
            return
        if may_return:
            copies = copies_of([*self.before.values(), *self.received])
            self.digests = None if self.digests is None else self.digests.clone()
            self.received = copies[len(self.before) :]
            self.before = dict(zip(self.before, copies, strict=False))
        else:
            self.inputs = ()
        self.lane.vacate()

    def _compute_again(
        self, upstream: Sequence[Any], idle: list[int], demand: Demand
    ) -> list[Tensor | None]:
        recording, lane, create_graph = self.recording, self.lane, torch.is_grad_enabled()
        if create_graph:
            _require_all_ranks(recording.groups)
        before, changed = dict(self.before), self._changed()
        if lane.user() is self and not create_graph:
            before = {p: x for p, x in recording.staged.items() if p in changed} | before
        if changed - before.keys():
            raise RuntimeError(
                "this backward must compute a captured module again, and a tensor that it read has "
                "since been changed in place. Change a copy, or leave that module uncaptured."
            )
        inputs = list(self.inputs)
        for place, copy in zip(before, copies_of(list(before.values())), strict=True):
            inputs[place] = copy
        self._leave_lane(may_return=True)
        received, state = iter(self.received), lane.generator.get_state()
        with (
            torch.enable_grad(),
            private.outside_vmap(),
            torch.autocast(lane.device.type, *self.autocast, cache_enabled=False),
            handing_over(lambda _, __, tensors: _receive(tensors[0], next(received))),
        ):
            for place in recording.differentiable:
                x = inputs[place]
                is_linked = create_graph and x.requires_grad
                inputs[place] = x.view_as(x) if is_linked else x.detach().requires_grad_()
            lane.generator.set_state(self.random_state)
            try:
                results = recording.function(*inputs)
            finally:
                lane.generator.set_state(state)
        wanted = demand.inputs or [True] * len(self.sources)
        sources = [inputs[place] for place in compress(recording.differentiable, wanted)]
        used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        ys, gs = [results[recording.made[i]] for i in used], [upstream[i] for i in used]
        with torch.enable_grad():
            ys += [_NoGradient.apply(results[recording.made[i]]) for i in idle]
        gs += [None] * len(idle)
        found = iter(
            torch.autograd.grad(ys, sources, gs, create_graph=create_graph, allow_unused=True)
        )
        return [next(found) if is_in else None for is_in in wanted]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, outputs = call, call.forward()
        pairs = zip(outputs, call.recording.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(y for y, has_gradient in pairs if not has_gradient))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        idle = call.visited_without_gradient(upstream)
        found = call.backward(upstream, idle, ctx.next_functions)
        if not idle and any(found[index] is None for index in call.recording.inner):
            skip_unused()
        if not call.inputs:
            ctx.call = None
        return None, *found


class _Visited(torch.autograd.Function):
    """Notes the passes that come to an output, with or without a gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, index: int, visits: set[tuple[int, int]]) -> Tensor:
        ctx.index, ctx.visits = index, visits
        ctx.set_materialize_grads(False)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.visits.add((private.backward_id(), ctx.index))
        return gradient, None, None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        return None


def _once(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded dimension."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if s else 1) for s in strides)] if 0 in strides else tensor


@torch.no_grad()
def _receive(rows: Tensor, received: Tensor) -> None:
    rows.copy_(received)


def _require_all_ranks(groups: Sequence[ProcessGroup]) -> None:
    """The second derivative of a call that is computed again makes more exchanges."""
    for group in groups:
        _agreements[group.group_name] += 1
        prefix, store = f"trainops/again/{_agreements[group.group_name]}", group.get_group_store()
        store.set(f"{prefix}/{group.rank()}", "")
        try:
            store.wait([f"{prefix}/{rank}" for rank in range(group.size())], _AGREEMENT)
        except RuntimeError as error:
            raise RuntimeError(
                "this rank replayed a SyncBN before a backward with create_graph, and another "
                "did not. Take that derivative in the first step too, which keeps the module "
                "eager on all ranks."
            ) from error
