"""A tensor with several readers: one kernel of ours adds their gradients.

torch adds them in pairs, and slowly if one is a slice from a `cat`. After a sum with ReLU, that
kernel is the ReLU's backward too.
"""

import operator
from typing import Any

from torch import fx

from ...spatial._merge import add, fork, join
from .._run import excite
from ._graph import between, emit, first_obstacle, is_fresh, is_image, is_last, uses_of, value_of


def find_forks(graph: fx.Graph) -> list[fx.Node]:
    """Once layers are fused, it no longer shows who only reads."""

    def gains(x: fx.Node, users: list[fx.Node]) -> bool:
        is_joined = any(user.target is join for user in users)
        return len(users) > 2 or (len(users) == 2 and (is_joined or _is_rectified_sum(x)))

    return [
        x
        for x in graph.nodes
        if x.op.startswith("call") and is_image(x) and value_of(x).requires_grad and is_last(x)
        if gains(x, users := uses_of(x, False)) and all(map(is_fresh, users))
        if first_obstacle(x, sorted(users)[-2 if is_fresh(x) else -1]) is None
    ]


def _is_rectified_sum(x: fx.Node) -> bool:
    return x.target is add and bool(x.args[2])


def insert_fork(x: fx.Node) -> None:
    users = uses_of(x, False)
    # The product of squeeze-and-excitation hands its gradient to the mean.
    keys: dict[fx.Node, Any] = {u: u.args[2] if u.target is excite else u for u in users}
    readers = sorted(set(keys.values()))
    # A replay cuts the graph after an output, and no two of a piece's results may share memory.
    cuts = [n for n in between(x, max(users)) if any(user.op == "output" for user in n.users)]
    if len(readers) < 2 or (cuts and sum(user > cuts[0] for user in users) > 1):
        return
    if _is_rectified_sum(x):
        all_of_them = emit(x, add, *x.args, len(readers))
        x.target, x.args = operator.getitem, (all_of_them, 0)
    else:
        all_of_them = emit(x.next, fork, x, len(readers))
    after = all_of_them.next
    own = [emit(after, operator.getitem, all_of_them, i, like=x) for i in range(len(readers))]
    for user in users:
        user.replace_input_with(x, own[readers.index(keys[user])])
    if not x.users:
        x.graph.erase_node(x)
