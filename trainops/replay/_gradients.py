"""Takes a replay's gradients to their parameters and through DDP, with little host work."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, not_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..runtime import _torch_private as private


class Buckets:
    """Where DDP wants each gradient: the view that it put in `.grad` after the last backward."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.averaged = {id(parameter): parameter for parameter in private.parameters_of_ddp(ddp)}
        self.views: dict[int, Tensor] = {}
        self.has_hook: bool | None = None  # settled by the first replay

    def learn(self, leaves: Sequence[Tensor], placed: Sequence[Tensor | None]) -> None:
        if all(map(is_, map(_grad, leaves), placed)):
            return
        for leaf in leaves:
            if id(leaf) in self.averaged and leaf.grad is not None:
                self.views[id(leaf)] = leaf.grad

    def learn_after_eager_backward(self) -> None:
        """Or the first replay would need memory for a copy of all gradients."""
        leaves = [leaf for leaf in self.averaged.values() if leaf.grad is None]
        private.after_backward(lambda: self.learn(leaves, [None] * len(leaves)))


_grad, _is_leaf, _requires_grad = map(attrgetter, ("grad", "is_leaf", "requires_grad"))
_buckets: weakref.WeakKeyDictionary[nn.Module, Buckets] = weakref.WeakKeyDictionary()
_turns = count()


def buckets_of_running_ddp() -> Buckets | None:
    """If it will overwrite them in this step anyway."""
    ddp = private.running_ddp()
    if ddp is None or not (ddp.gradient_as_bucket_view and ddp.require_backward_grad_sync):
        return None
    if ddp not in _buckets:
        _buckets[ddp] = Buckets(ddp)
    return _buckets[ddp]


def buckets_for_a_replay() -> Buckets | None:
    """The same, after making DDP divide each as a whole."""
    ddp, buckets = private.running_ddp(), buckets_of_running_ddp()
    if ddp is None or buckets is None:
        return None
    if buckets.has_hook is None:
        buckets.has_hook = private.divides_by_all_ranks(ddp) and private.divide_whole_buckets(ddp)
    if buckets.has_hook and not private.divides_by_all_ranks(ddp):
        raise RuntimeError(
            "a captured model's DDP divides by all ranks. Call join with "
            "divide_by_initial_world_size=False from the first step, or leave that option out."
        )
    return buckets


def copied(length: int, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * length
    for index, copy in zip(gradients, private.foreach_clone([*gradients.values()]), strict=True):
        found[index] = copy
    return found


def accumulate(
    sources: Sequence[Tensor], gradients: Mapping[int, Tensor], buckets: Buckets | None
) -> list[Tensor | None]:
    """Does autograd's work for the leaves that no hook watches. Returns the other gradients.

    A model has hundreds, so the loops of a common step are left to `map`.
    """
    leaves, values = list(map(sources.__getitem__, gradients)), list(gradients.values())
    is_ours = list(map(_is_leaf, leaves))
    if not _are_unwatched(ours := list(compress(leaves, is_ours))):
        first = {id(leaf): i for i, leaf in reversed(list(enumerate(leaves)))}
        is_ours = [
            x.is_leaf and first[id(x)] == i and _are_unwatched([x]) for i, x in enumerate(leaves)
        ]
        ours = list(compress(leaves, is_ours))
    others = dict(compress(gradients.items(), map(not_, is_ours)))
    values, earlier = list(compress(values, is_ours)), list(map(_grad, ours))
    if not all(is_new := list(map(is_, earlier, repeat(None)))):
        for index, total in zip(compress(gradients, is_ours), earlier, strict=True):
            if total is not None and total.is_sparse:
                others[index] = gradients[index]
        is_dense = [total is not None and not total.is_sparse for total in earlier]
        private.foreach_add_([*compress(earlier, is_dense)], [*compress(values, is_dense)])
        ours, values = list(compress(ours, is_new)), list(compress(values, is_new))
    _place(ours, values, buckets)
    return copied(len(sources), others)


def _are_unwatched(leaves: list[Tensor]) -> bool:
    is_each_once = len(set(map(id, leaves))) == len(leaves)
    return is_each_once and all(map(_requires_grad, leaves)) and not private.have_hooks(leaves)


def _place(leaves: list[Tensor], gradients: list[Tensor], buckets: Buckets | None) -> None:
    """Gives each leaf its first gradient: in DDP's bucket, if it is known to have one there."""
    views: list[Any] = list(map(({} if buckets is None else buckets.views).get, map(id, leaves)))
    has_view = list(map(is_not, views, repeat(None)))
    private.foreach_copy_([*compress(views, has_view)], [*compress(gradients, has_view)])
    fresh = iter(private.foreach_clone([*compress(gradients, map(not_, has_view))]))
    for leaf, view in zip(leaves, views, strict=True):
        leaf.grad = next(fresh) if view is None else view
    if buckets is not None:
        private.after_backward(lambda: buckets.learn(leaves, views))


def accumulate_last(parameters: Iterable[Tensor]) -> None:
    """Has DDP send their gradients after all else, whether a rank replays or not.

    Eagerly it sends them between SyncBN's exchanges, and ranks must agree on that order.
    """
    with torch.inference_mode(False), torch.enable_grad():
        for parameter in parameters:
            if parameter.requires_grad and type(parameter) is nn.Parameter:
                # Finding it makes a node, so every later node has a higher number than this.
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                private.set_turn(node, next(_turns))
