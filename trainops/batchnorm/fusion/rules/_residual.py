"""bn(x) + r: the kernel that writes y reads r too.

If r exists before the layer, the sum moves up to the layer. If not, the layer's output moves down
to the sum, and its exchange stays. If r is another layer's output, the later layer writes the sum.
"""

from torch import Tensor, fx

from ._graph import form_of, layout_of, uses_of, value_of
from ._match import Match
from ._spellings import ADDS, ADDS_IN_PLACE, function_of


def take_residual(own: Match, bare: dict[fx.Node, Match]) -> None:
    """`bare` has the later layers that have nothing but this sum after them, by their ends."""
    add = own.next_use()
    if add is None or function_of(add) not in ADDS | ADDS_IN_PLACE:
        return
    others = [node for node in add.all_input_nodes if node is not own.end]
    if add.kwargs or len(others) != 1 or not isinstance(value_of(others[0]), Tensor):
        return own.refuse("it is added to a number, to itself or with a factor", add)
    other, is_left = others[0], add.args[0] is own.end
    later = bare.get(other) if len(uses_of(other)) == 1 else None
    if form_of(other) != form_of(own.node) or 0 in layout_of(other):
        return own.refuse("the residual broadcasts, or has another dtype", add)
    if any(layout_of(add) != layout_of(each.node) for each in (own, later or own)):
        return own.refuse("the residual has another memory layout", add)
    if function_of(add) in ADDS_IN_PLACE and not (is_left or later):
        return own.refuse("it is added in place to a tensor that others may hold", add)
    if not own.is_clear(own.node, add):
        return
    if later is None:
        own.take(add, "add", residual=other)
        own.place = own.node if other < own.node else add
    else:
        own.host, later.guest = later, own
        later.take(add, residual=own.end)
        # The one on the left is reported to have the sum.
        own.after, later.after = (["add"], ["residual"]) if is_left else (["residual"], ["add"])
