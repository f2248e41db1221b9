"""One kind of call of a piece, forward and backward, as CUDA graphs with collectives between."""

import functools
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..batchnorm.paths._replayed import handing_over
from ..runtime import _torch_private as private
from ..runtime._convolutions import convolving_with
from ._lanes import Action, Lane
from ._split import Subgraph
from ._trial import VIEWS, has_views, new_tensors, storage
from ._weights import Weights


class Layout(NamedTuple):
    """Of an input that is copied in."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape, x.stride(), x.dtype, x.requires_grad, x.is_leaf)


class Demand(NamedTuple):
    """What a backward pass asks for. None stands for all."""

    outputs: tuple[bool, ...] | None = None  # which have a gradient
    inputs: tuple[bool, ...] | None = None  # which need one


class Recording:
    """`inputs` has a `Layout` for each tensor that is copied in. Any other is read where it is.

    Nothing runs, so one that fails has changed nothing.
    """

    def __init__(
        self,
        lane: Lane,
        subgraph: Subgraph,
        inputs: Sequence[Any],
        written: Collection[int],
        demand: Demand,
    ) -> None:
        self.function, self._weights, self.demand = subgraph.function, subgraph.weights, demand
        self.forward: list[Action] = []
        self.backward: list[Action] = []
        self.groups: list[ProcessGroup] = []
        self.received: list[Tensor] = []  # by the exchanges of forward
        self.differentiable = [
            place
            for place, x in enumerate(inputs)
            if torch.is_grad_enabled() and getattr(x, "requires_grad", False)
        ]
        torch.clear_autocast_cache()  # a cast must be part of the graph
        try:
            with lane.capturing():
                self._record(lane, list(inputs), written)
        finally:
            torch.clear_autocast_cache()

    def _record(self, lane: Lane, inputs: list[Any], written: Collection[int]) -> None:
        """What is kept lives until the end, so that no later op takes its memory."""
        layouts = {place: x for place, x in enumerate(inputs) if isinstance(x, Layout)}
        for place, (shape, stride, dtype, *_) in layouts.items():
            inputs[place] = torch.empty_strided(shape, stride, dtype=dtype, device=lane.device)
        lane.cut()  # under deterministic algorithms, torch fills what is empty
        tensors = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor)}
        self.staged = {place: lane.borrowed(inputs[place]) for place in layouts}
        constant = [place for place in tensors if place not in self.differentiable]
        # Batch norms change their statistics without telling autograd.
        changing = {*written, *(place for place in constant if tensors[place].dim() < 2)}
        self.written_back = sorted(changing.intersection(layouts))
        # To compute the call again: all that is no weight, as it was.
        state = {*written, *(p for p in constant if not isinstance(tensors[p], nn.Parameter))}
        state = state if self.differentiable else set()
        copied = [place for place in state if place in changing or place not in layouts]
        before = {place: tensors[place] for place in state}
        before.update(zip(copied, copies_of([tensors[place] for place in copied]), strict=True))
        self.before = {place: lane.borrowed(x) for place, x in before.items()}

        # Leaves of our own: a parameter's accumulator belongs to another stream, and has hooks.
        leaves = [inputs[place].detach().requires_grad_() for place in self.differentiable]
        was_leaf = [(layouts.get(p) or inputs[p]).is_leaf for p in self.differentiable]
        self.leaves = list(compress(self.differentiable, was_leaf))
        self.inner = [index for index, is_leaf in enumerate(was_leaf) if not is_leaf]
        for place, leaf, is_leaf in zip(self.differentiable, leaves, was_leaf, strict=True):
            inputs[place] = leaf if is_leaf else leaf.view_as(leaf)  # autocast caches a leaf's cast
        owners = {storage(x): place for place, x in tensors.items()}
        overwritten = {storage(tensors[place]) for place in written}
        weights = [inputs[place] for place in sorted(self._weights)]
        weights = [x for x in weights if x.is_leaf and storage(x) not in overwritten]
        # All else is read anew by a call that is computed again, so it must not have changed.
        self.guarded = sorted(tensors.keys() - state) if self.differentiable else []
        convolve = Weights(lane, weights, [tensors[place] for place in self.guarded])
        self.digests = None if convolve.digests is None else lane.borrowed(convolve.digests)
        kept: list[Tensor] = []
        saved: set[int] = set()

        def note_saved(tensor: Tensor) -> Tensor:
            if private.has_storage(tensor) and storage(tensor) in owners:
                saved.add(owners[storage(tensor)])
            return tensor.detach()

        with (
            self._taking_exchanges(lane, self.forward, kept),
            convolving_with(convolve),
            torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor),
        ):
            results = self.function(*inputs)
        self.forward += filter(None, [lane.cut()])
        self.saved = sorted(saved)  # the inputs that backward reads
        self.made = new_tensors(inputs, results)
        outputs = [results[index] for index in self.made]
        if has_views(inputs, outputs):
            raise NotImplementedError(VIEWS)
        # Each result by its place among the inputs, the new tensors and the plain values.
        self.values = [y for y in results if not isinstance(y, Tensor)]
        places = {id(x): place for place, x in enumerate([*inputs, *outputs, *self.values])}
        self.results = [places[id(y)] for y in results]
        self.outputs = list(map(lane.borrowed, outputs))
        self.has_gradient = tuple(y.requires_grad for y in outputs)
        self.received = list(map(lane.borrowed, kept))
        del results
        if any(self.has_gradient):
            lane.as_backward(lambda: self._record_backward(lane, outputs, leaves, was_leaf))

    def _record_backward(
        self, lane: Lane, outputs: list[Tensor], leaves: list[Tensor], was_leaf: list[bool]
    ) -> None:
        used = [i for i, is_used in enumerate(self.demand.outputs or self.has_gradient) if is_used]
        needed = [i for i in range(len(leaves)) if (self.demand.inputs or [True] * len(leaves))[i]]
        upstream = [torch.empty_like(outputs[i]) for i in used]
        lane.cut()
        edges = [torch.autograd.graph.get_gradient_edge(outputs[i]) for i in used]
        outputs.clear()  # so that backward can reuse their memory
        self.upstream = dict(zip(used, map(lane.borrowed, upstream), strict=True))
        with (
            self._taking_exchanges(lane, self.backward, []),
            torch.autograd.set_multithreading_enabled(False),  # a capture belongs to its thread
            torch.autocast(lane.device.type, enabled=False),
        ):
            found = torch.autograd.grad(
                edges, [leaves[i] for i in needed], upstream, allow_unused=True
            )
        lane.rejoin()
        given = {i: each for i, each in zip(needed, found, strict=True) if each is not None}
        sparse = {i: private.sparse_entries(each) for i, each in given.items() if each.is_sparse}
        dense = {
            i: _like(leaves[i], each) if was_leaf[i] else each
            for i, each in given.items()
            if i not in sparse
        }
        self.backward += filter(None, [lane.cut()])
        self.gradients = {i: lane.borrowed(gradient) for i, gradient in dense.items()}
        self.sparse_gradients = {i: [*map(lane.borrowed, parts)] for i, parts in sparse.items()}

    def _taking_exchanges(self, lane: Lane, actions: list[Action], kept: list[Tensor]) -> Any:
        """`kept` gets what each receives, if the call may have to be computed again."""
        keeps, taken = actions is self.forward and self.differentiable, set[ProcessGroup]()

        def note(group: ProcessGroup) -> None:
            if group.size() > 1 and group not in self.groups:
                self.groups.append(group)

        def between(collective: Callable[..., Any], group: ProcessGroup, tensors: Any) -> None:
            actions.extend(filter(None, [lane.cut()]))
            actions.append(functools.partial(collective, *map(lane.borrowed, tensors), group=group))
            note(group)
            kept.extend([tensors[0].clone()] if keeps else [])

        def inside(take_mailbox: Action, group: ProcessGroup, tensors: Any) -> None:
            if group not in taken:
                taken.add(group)
                actions.insert(0, take_mailbox)
            note(group)
            kept.extend(tensors if keeps else [])

        return handing_over(between, inside)


def _like(leaf: Tensor, gradient: Tensor) -> Tensor:
    """In the layout that autograd gives a `.grad`."""
    sides = zip(leaf.shape, leaf.stride(), gradient.stride(), strict=True)
    if all(size == 1 or wanted == given for size, wanted, given in sides):
        return gradient.as_strided(leaf.shape, leaf.stride())
    return torch.empty_like(leaf).copy_(gradient)


@torch.no_grad()
def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """With one launch for each dtype."""
    copies = list(map(torch.empty_like, tensors))
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
        private.foreach_copy_([copies[i] for i in alike], [tensors[i] for i in alike])
    return copies
