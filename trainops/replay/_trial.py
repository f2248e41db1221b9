"""The first calls of a piece run eagerly, and show what a replay of it would lose."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import _torch_private as private

VIEWS = "it gives a view of an input or of another output"
_PLAIN = (int, float, bool, type(None), torch.Size, torch.dtype, torch.device)
_MOST_GUARDED_BYTES = 4 << 30  # of a table, a step reads a few rows, and its digest would read all


def is_plain(value: Any) -> bool:
    if type(value) in (Tensor, nn.Parameter):
        return not value.is_inference() and private.has_storage(value)
    return isinstance(value, _PLAIN)


def try_out(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], visible: Collection[int]
) -> tuple[Sequence[Any], list[int], str]:
    """The outputs, the inputs that it wrote to, and what keeps it from being replayed."""
    if not all(map(is_plain, inputs)):
        return function(*inputs), [], "it takes a value that is no tensor or number"
    tensors = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor)}
    versions = {place: private.version(x) for place, x in tensors.items()}
    edges, before = {x.grad_fn for x in tensors.values()}, modes()
    places = [_place(x) for x in tensors.values()]
    outputs = function(*inputs)
    written = [place for place, x in tensors.items() if private.version(x) != versions[place]]
    if not all(map(is_plain, outputs)):
        return outputs, written, "it gives a value that is no tensor or number"
    made = [outputs[index] for index in new_tensors(inputs, outputs)]
    takes_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
    largest = max((x.nbytes for x in tensors.values()), default=0) if takes_gradients else 0
    causes = {
        "it reads a tensor that is too large to check in each step": largest > _MOST_GUARDED_BYTES,
        "it leaves a mode switched": modes() != before,
        "it changes an input that has a gradient": any(not tensors[p].is_leaf for p in written),
        "it gives an input other memory": places != [_place(x) for x in tensors.values()],
        VIEWS: has_views(inputs, made),
        "it makes a leaf": not takes_gradients and any(y.requires_grad for y in made),
        "an output also feeds the inside": _feeds_inside(outputs, visible, edges),
    }
    return outputs, written, next((cause for cause, holds in causes.items() if holds), "")


def new_tensors(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
    """The outputs that are neither an input nor an earlier output."""
    first = {id(y): i for i, y in reversed(list(enumerate(outputs))) if isinstance(y, Tensor)}
    return sorted(first[key] for key in first.keys() - set(map(id, inputs)))


def has_views(inputs: Sequence[Any], made: Sequence[Tensor]) -> bool:
    """A replay gives copies, so a change to one would not show in the other."""
    memory = [storage(y) for y in made if y.numel()]
    given = {storage(x) for x in inputs if isinstance(x, Tensor)}
    return len({*memory}) < len(memory) or not given.isdisjoint(memory)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def modes() -> tuple[Any, ...]:
    """torch's switches that choose kernels."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.is_grad_enabled(),
        *(torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cuda", "cpu")),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
        matmul.fp32_precision,
    )


def _feeds_inside(outputs: Sequence[Any], visible: Collection[int], inputs: set[Any]) -> bool:
    """The graph was cut at those that show in it, but not at one that has two names there."""
    ends = {i: y for i, y in enumerate(outputs) if getattr(y, "grad_fn", None) is not None}
    shown = {(y.grad_fn, y.output_nr) for i, y in ends.items() if i in visible}
    waiting = [y.grad_fn for y in ends.values()] if len(ends) > 1 else []
    seen = {*inputs, None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if not shown.isdisjoint(node.next_functions):
                return True
            waiting += [source for source, _ in node.next_functions]
    return False
