"""Takes a replay's gradients to their parameters and through DDP, with little host work."""

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..runtime import _torch_private as private


class Buckets:
    """Where DDP wants each gradient: the view that it put in `.grad` after the last backward."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.averaged = {id(parameter): parameter for parameter in private.parameters_of_ddp(ddp)}
        self.views: dict[int, Tensor] = {}
        self.has_hook = private.divides_by_all_ranks(ddp) and private.divide_whole_buckets(ddp)

    def learn(self, leaves: Sequence[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) in self.averaged and leaf.grad is not None:
                self.views[id(leaf)] = leaf.grad


_buckets: weakref.WeakKeyDictionary[nn.Module, Buckets] = weakref.WeakKeyDictionary()
_turns = itertools.count()


def buckets_of_running_ddp() -> Buckets | None:
    """If it will overwrite them in this step anyway."""
    ddp = private.running_ddp()
    if ddp is None or not (ddp.gradient_as_bucket_view and ddp.require_backward_grad_sync):
        return None
    if ddp not in _buckets:
        _buckets[ddp] = Buckets(ddp)
    if _buckets[ddp].has_hook and not private.divides_by_all_ranks(ddp):
        raise RuntimeError(
            "a captured model's DDP divides by all ranks. Call join with "
            "divide_by_initial_world_size=False from the first step, or leave that option out."
        )
    return _buckets[ddp]


def copied(count: int, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
    copies = dict(zip(gradients, private.foreach_clone(list(gradients.values())), strict=True))
    return list(map(copies.get, range(count)))


def accumulate(
    sources: Sequence[Tensor], gradients: Mapping[int, Tensor], buckets: Buckets | None
) -> list[Tensor | None]:
    """Does autograd's work for the leaves that no hook watches. Returns the other gradients."""
    views = {} if buckets is None else buckets.views
    sums: list[tuple[Tensor, Tensor]] = []
    placed: list[tuple[Tensor, Tensor]] = []
    fresh, others, leaves, seen = {}, {}, [], set()
    for index, gradient in gradients.items():
        leaf = sources[index]
        if not (leaf.is_leaf and leaf.requires_grad) or private.has_hooks(leaf) or id(leaf) in seen:
            others[index] = gradient
            continue
        seen.add(id(leaf))
        if (earlier := leaf.grad) is not None:
            if earlier.is_sparse:
                others[index] = gradient
            else:
                sums.append((earlier, gradient))
            continue
        leaves.append(leaf)
        if (view := views.get(id(leaf))) is None:
            fresh[index] = gradient
        else:
            leaf.grad = view
            placed.append((view, gradient))
    private.foreach_add_([to for to, _ in sums], [of for _, of in sums])
    private.foreach_copy_([to for to, _ in placed], [of for _, of in placed])
    for index, copy in zip(fresh, private.foreach_clone(list(fresh.values())), strict=True):
        sources[index].grad = copy
    if buckets is not None:
        private.after_backward(lambda: buckets.learn(leaves))
    return copied(len(sources), others)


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
