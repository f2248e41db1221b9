"""bn(x W^T + b): the moments follow from those of x. `stages/_fold.py` has the algebra."""

from typing import Any

from ...spatial._layout import in_either_layout
from ...stages._fold import Convolution
from .. import _folding
from ._graph import between, form_of, is_fresh, is_size, recognise, uses_of
from ._match import Match
from ._spellings import as_pointwise


def take_convolution(own: Match) -> None:
    node, level = own.call.x, own.call.fusion
    found = recognise(as_pointwise, node)
    if found is None or level < _folding.FOLDED_WHERE_FASTER or own.call.residual is node:
        return
    weight, bias, stride = found
    (outputs, inputs, *window), (shape, dtype, _) = form_of(weight)[0], form_of(node)
    is_wanted = level == _folding.ALWAYS_FOLDED or _folding.could_win(inputs, outputs)
    # Past anything else, its weight's gradient would take another turn among the exchanges.
    is_adjacent = len(uses_of(node)) == 1 and all(map(is_size, between(node, own.node)))
    are_kept = all(map(_is_kept, filter(None, (weight, bias))))
    if window == [1, 1] and len(shape) == 4 and is_wanted and is_adjacent and are_kept:
        convolution = Convolution(weight, bias, stride, dtype)
        own.call = own.call._replace(x=node.args[0], convolution=convolution)
        own.taken.append(node)
        own.before.append("conv")


def _is_kept(weight: Any) -> bool:
    """Backward would refuse one that has changed in place."""
    weight = weight.args[0] if weight.target is in_either_layout else weight
    return all(is_fresh(use) or use.target is in_either_layout for use in uses_of(weight, False))
