"""Which `masked` blocks hold now.

In a forward those are the open ones. A checkpoint repeats a forward inside backward, maybe after
the block has ended or inside another. There it is those that were open when the running autograd
node was made, which its number tells.

They are read as `_blocks.current`. Dynamo guards a module's attribute by reading it, so a compiled
region inside a checkpoint gets the right mask too, with no break in its graph.
"""

import itertools
import math
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING

from ...runtime import _torch_private as private
from ._mask import Mask

# Nothing tells when a graph is gone, so each model keeps the masks of its latest blocks.
FEWEST_KEPT, _MOST_KEPT, _MOST_BYTES = 16, 1024, 32 << 20

_numbers = itertools.count()


class Block:
    def __init__(self, scope: str, mask: Mask | None) -> None:
        self.scope, self.mask, self.is_forgotten = scope, mask, False
        self.bytes = 0 if mask is None else mask.real.nbytes
        self.number, self.is_in_backward = next(_numbers), private.is_in_backward()
        self.start, self.stop = private.next_node_number(), math.inf

    def made(self, node: int) -> bool:
        return self.start <= node < self.stop


class History:
    """The blocks around one set of layers. Those layers keep it alive."""

    def __init__(self) -> None:
        self.scope = f"model {next(_numbers)}"
        self._kept: deque[Block] = deque()
        self._bytes = 0
        self._forgotten: list[Block] = []  # one that spans all that are no longer kept

    def begin(self, mask: Mask | None) -> Block:
        _open.append(block := Block(self.scope, mask))
        return block

    def end(self, block: Block) -> None:
        _open.remove(block)
        block.stop = private.next_node_number()
        if block.is_in_backward:
            _running_pass().inner.append(block)
        elif block.start < block.stop:
            self._keep(block)

    def _keep(self, block: Block) -> None:
        if self._kept and block.stop < self._kept[-1].stop:  # each thread numbers its own nodes
            self._kept, self._bytes, self._forgotten = deque(), 0, []
        self._kept.append(block)
        self._bytes += block.bytes
        while len(self._kept) > (FEWEST_KEPT if self._bytes > _MOST_BYTES else _MOST_KEPT):
            oldest = self._kept.popleft()
            self._bytes -= oldest.bytes
            oldest.mask, oldest.is_forgotten = None, True
            oldest.start = min(each.start for each in (oldest, *self._forgotten))
            self._forgotten = [oldest]

    def around(self, node: int) -> list[Block]:
        later = itertools.takewhile(lambda block: node < block.stop, reversed(self._kept))
        return [block for block in (*later, *self._forgotten) if block.made(node)]


class _Pass:
    """An outermost backward. Reentrant checkpoints start others in it, on nodes that it made."""

    def __init__(self) -> None:
        self.id, self.has_ended = private.backward_id(), False
        self.outer: list[Block] = []  # around the node that it is running
        self.inner: list[Block] = []  # which that node's recomputation has opened and closed

    def __call__(self) -> None:
        self.has_ended = True


_histories: weakref.WeakValueDictionary[tuple[int, ...], History] = weakref.WeakValueDictionary()
_open: list[Block] = []
_thread = threading.local()


def history_of(layers: tuple[int, ...]) -> History:
    """By the layers' numbers, since their model may be made anew for each block, as a slice is."""
    return _histories.get(layers) or _histories.setdefault(layers, History())


def _running_pass() -> _Pass:
    running = getattr(_thread, "reference", lambda: None)()
    if running is None or running.has_ended:
        running = _Pass()
        private.after_backward(running)  # which holds it, and lets go after an error too
        _thread.reference = weakref.ref(running)
    return running


def _current() -> list[Block]:
    """The innermost first."""
    if (node := private.running_node_number()) is None:
        return _open[::-1]
    running = _running_pass()
    found = [block for block in _open if block.is_in_backward]
    if running.id == private.backward_id():
        running.outer = [b for b in _open if not b.is_in_backward and b.made(node)]
        running.outer += [b for each in list(_histories.values()) for b in each.around(node)]
    else:
        found += [block for block in running.inner if block.made(node)]
    return sorted([*found, *running.outer], key=lambda block: -block.number)


if TYPE_CHECKING:
    current: list[Block]
else:

    def __getattr__(name: str) -> list[Block]:
        if name != "current":
            raise AttributeError(name)
        return _current()
