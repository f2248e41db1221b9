"""One real, eager call under observation. Two that agree show that a graph can stand for them."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ...runtime._torch_private import LAST_RATES, pytree
from ._arguments import Arguments, Staged, is_input
from ._code import UserCode, obstacle
from ._interludes import intercepted
from ._observer import OUTSIDE, Observer, address
from ._snapshot import is_plain, token
from ._watch import Watch

AS_TENSOR = (
    "Pass it to the step in a tensor, or keep it in a tensor on the GPU that you change in place."
)
_SCHEDULE = {"param_groups", "last_epoch", LAST_RATES}


class Rehearsal:
    """`obstacle` says why no graph can stand for this call, if the call alone shows that."""

    def __init__(self, watch: Watch, user_code: UserCode) -> None:
        self._watch, self._observer = watch, Observer(user_code)
        named = (watch.lines | watch.attributes).items()
        self._observer.draw_line = next((line for name, line in named if "rand" in name), "")
        self.dense: set[int] = set()  # the leaves, by id, that get a dense gradient
        self.assignments: dict[str, Any] = {}  # what the call leaves in watched variables

    @property
    def obstacle(self) -> str:
        return self._observer.obstacle

    @property
    def communicates(self) -> bool:
        return self._observer.communicates

    def run(self, function: Callable[..., Any], arguments: Arguments, device: torch.device) -> Any:
        observer, leaves = self._observer, self._watch.leaves
        staged = Staged(arguments.tensors, device)
        self._at_entry = [leaf.grad for leaf in leaves]
        existing = _allocated() if device.type == "cuda" else None
        with (
            intercepted(self._watch.eager_objects, self._interlude),
            observer.watching(self._watch.clocks),
        ):
            result = arguments.call(function, staged.tensors)
        staged.note_changes()
        staged.write_back(arguments.tensors)
        self._check_gradients()
        outputs, structure = pytree.tree_flatten(result)
        self._result = structure, [None if isinstance(x, Tensor) else token(x) for x in outputs]
        for output in outputs:
            if not (is_plain(output) or (is_input(output) and output.device == device)):
                fix = "Return tensors on the GPU, alone or in tuples, lists and dicts."
                observer.note(f"it returns an object of type {type(output).__name__}", fix, "")
        # What the call made, or was given, is another tensor each time by right.
        fresh: Any = (*staged.tensors, *outputs, *self._at_entry, *(leaf.grad for leaf in leaves))
        self._fresh = {address(x) for x in fresh if is_input(x)}
        # Extensions and compiled code allocate without an op that the observer would see.
        self._fresh |= set() if existing is None else observer.sources.keys() - existing
        del self._at_entry
        return result

    def review(self, after: Watch) -> None:
        """Holds the Python values after the call against those before."""
        before, observer = self._watch, self._observer
        self.assignments, lost = assignments(before, after)
        if lost:
            observer.note(f"it changes {lost}", OUTSIDE, before.line_of(lost))
        for reference, line in observer.leaves.values():
            leaf = reference()
            if leaf is not None and leaf.numel() and not before.knows(leaf):
                observer.note("it trains a tensor that is in no model", "Add it to one.", line)
        # Held, so that a tensor which takes the place of one of them has another address.
        self._sources = {
            place: (storage, line)
            for place, (reference, line) in observer.sources.items()
            if (storage := reference()) is not None and place not in self._fresh
        }
        del self._watch

    def difference(self, earlier: "Rehearsal") -> str:
        """What differed between the two calls, though no watched value did."""
        ours, theirs = self._observer, earlier._observer
        for index, (op, other) in enumerate(zip_longest(ours.ops, theirs.ops)):
            if op != other:
                line = next(filter(None, ours.lines[index::-1]), "")
                return obstacle(
                    "it uses a Python value that changes between calls", line, AS_TENSOR
                )
        for place, (_, line) in self._sources.items():
            if place not in earlier._sources:
                return obstacle("it reads another tensor on each call", line, AS_TENSOR)
        if self._result != earlier._result or self.assignments != earlier.assignments:
            return obstacle("it returns or stores a Python value that changes", "", OUTSIDE)
        return ""

    def _interlude(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observer, watch, name = self._observer, self._watch, getattr(function, "__name__", "")
        values = pytree.tree_leaves((args, kwargs))
        observer.record(name, values)
        observer.record(name, [id(v) for v in values if not (is_plain(v) or is_input(v))])
        self._check_gradients()
        gradients = [leaf.grad for leaf in watch.leaves]
        with observer.paused():
            result = function(*args, **kwargs)
        if result is not None or any(
            p.grad is not g for p, g in zip(watch.leaves, gradients, strict=True)
        ):
            fix = "Give an optimiser no closure, and return None from an uncaptured function."
            observer.note(f"{name}() returns a value or replaces gradients", fix)
        is_scheduler = isinstance(getattr(function, "__self__", None), LRScheduler)
        if is_scheduler and _SCHEDULE & watch.attributes.keys():
            observer.note("it both steps a scheduler and reads its values", OUTSIDE)
        return result

    def _check_gradients(self) -> None:
        for leaf, earlier in zip(self._watch.leaves, self._at_entry, strict=True):
            if leaf.grad is not None and not leaf.grad.is_sparse:
                self.dense.add(id(leaf))
            elif leaf.grad is not None and leaf.grad is earlier:
                fix = "Call zero_grad() in every step, or use sparse_grad=False."
                self._observer.note("it keeps a sparse gradient from the call before", fix, "")


def _allocated() -> set[int]:
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    return {block["address"] for block in blocks if block["state"] == "active_allocated"}


def assignments(before: Watch, after: Watch) -> tuple[dict[str, Any], str]:
    """The plain values that a call set, and the name of a change that a replay could not repeat."""
    made: dict[str, Any] = {}
    if before.state == after.state:
        return made, ""
    for name in {**before.values, **after.values}:
        value: Any = after.values.get(name)
        if value != before.values.get(name):
            # An optimiser reads its values in the middle of the step, and they are set at its end.
            if name not in before.setters or name not in after.setters or ".param_groups" in name:
                return made, name
            made[name] = value[1]
    return made, ""
