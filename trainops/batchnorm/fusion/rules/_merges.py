"""Resizes, and the `cat` or the sum in which they and several layers meet: one pass writes each."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...spatial._merge import Resize, add, join
from ...stages._activations import RELU
from .._traced import batch_norm
from ._dtypes import convolves, read_as
from ._graph import (
    DTYPE_OF,
    emit,
    first_obstacle,
    form_of,
    is_fresh,
    is_image,
    is_last,
    recognise,
    retarget,
    stays_unchanged,
    uses_of,
    value_of,
)
from ._spellings import ADDS, ADDS_IN_PLACE, as_activation, function_of, is_identity

_MODES = "nearest", "nearest-exact", "bilinear", "trilinear"
EXTENDS = (
    "trainops_extends"  # in the meta of a `cat`: the earlier one that gives its first channels
)


def rewrite_sums(graph: fx.Graph) -> None:
    """Those that a layer's own kernel cannot take: of three or more terms, or with a resize."""
    done: set[fx.Node] = set()
    for root in reversed(list(graph.nodes)):
        if root in done or not (_is_sum(root) and is_last(root)):
            continue
        inner: list[fx.Node] = []
        terms = _terms_of(root, inner)
        resizes = [term for term in terms if _can_move(term, root, inner)]
        layers = sum(term.target is batch_norm for term in terms)
        if not (resizes or (layers >= 2 and len(terms) >= 3)):
            continue
        if any(map(_is_weight, terms)) or first_obstacle(min([*inner, root]).prev, root, inner):
            continue
        relu = _relu_after(root)
        deciding = tuple(map(terms.index, _deciding_dtype(root, inner)))
        if dtype := read_as(relu or root):
            root.meta[DTYPE_OF] = dtype
        retarget(root, add, _moved(terms, resizes, root), dtype or deciding, relu is not None)
        if relu is not None:
            relu.replace_all_uses_with(root)
        done.update(gone := {*inner, *resizes, *filter(None, [relu])})
        for node in sorted(gone, reverse=True):
            graph.erase_node(node)


def _is_sum(node: Any) -> bool:
    function = function_of(node)
    if function not in ADDS | ADDS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return False
    if not all(is_image(x) and form_of(x)[0] == form_of(node)[0] for x in (node, *node.args)):
        return False
    return function in ADDS or _is_private(node.args[0])


def _is_private(node: Any) -> bool:
    is_own = is_fresh(node) or _is_sum(node)
    is_passed_on = recognise(is_identity, node) and _is_private(node.args[0])
    return len(uses_of(node, False)) == 1 and bool(is_own or is_passed_on)


def _terms_of(node: Any, inner: list[fx.Node]) -> list[fx.Node]:
    terms = []
    for x in node.args:
        if len(x.users) == 1 and node.args[0] is not node.args[1] and _is_sum(x):
            inner.append(x)
            terms += _terms_of(x, inner)
        else:
            terms.append(x)
    return terms


def _deciding_dtype(node: Any, inner: list[fx.Node]) -> list[fx.Node]:
    parts = node.args[:1] if function_of(node) in ADDS_IN_PLACE else node.args
    return [term for x in parts for term in (_deciding_dtype(x, inner) if x in inner else [x])]


def _relu_after(root: fx.Node) -> fx.Node | None:
    user, *others = *root.users, None
    if user is None or len(others) > 1 or user.args[:1] != (root,):
        return None
    is_relu = (recognise(as_activation, user) or [None])[0] == RELU
    return user if is_relu and not first_obstacle(root, user) else None


def rewrite_joins(graph: fx.Graph) -> None:
    cats = [node for node in graph.nodes if _parts_of(node)]
    _extend_earlier(cats)
    resizes = [node for node in graph.nodes if _resize_of(node)]
    dtypes = {node: read_as(node) for node in (*cats, *resizes)}
    layouts = {node: _may_be_last(node) for node in dtypes}
    for node in filter(layouts.get, cats):
        moved = {x for x in _parts_of(node) if _can_move(x, node, [])}
        retarget(node, join, _moved(_parts_of(node), moved, node), dtypes[node], True)
        for resize in moved:
            resizes.remove(resize)
            graph.erase_node(resize)
    for node in resizes:
        retarget(node, join, _moved([node], [node], node), dtypes[node], layouts[node])


def _extend_earlier(cats: list[fx.Node]) -> None:
    """cat(a, b, c) = cat(cat(a, b), c). Backward then makes one sum a layer, not one a pair."""
    earlier: dict[tuple[fx.Node, ...], fx.Node] = {}
    for node in cats:
        parts = _parts_of(node)
        earlier[parts], prefix = node, earlier.get(parts[:-1])
        if prefix and stays_unchanged(prefix) and not first_obstacle(prefix, node):
            node.args, node.kwargs, node.meta[EXTENDS] = ([prefix, parts[-1]], 1), {}, prefix


def _parts_of(node: fx.Node) -> tuple[Any, ...]:
    """Of a `cat` of images along their channels."""
    if function_of(node) is not torch.cat or not node.args or not is_image(node):
        return ()
    parts, shape = node.args[0], form_of(node)[0]
    named = dict(zip(["dim"], node.args[1:], strict=False)) | node.kwargs
    if named not in ({"dim": 1}, {"dim": 1 - len(shape)}) or not isinstance(parts, list | tuple):
        return ()
    return tuple(parts) if all(map(is_image, parts)) else ()


def _resize_of(node: fx.Node) -> Resize | None:
    if function_of(node) is not F.interpolate or not is_image(node):
        return None
    given: Any = dict(zip((*Resize._fields, "antialias"), node.args, strict=False)) | node.kwargs
    resize = None if given.pop("antialias", False) else Resize(**given)
    return resize if resize and resize.mode in _MODES and is_image(resize.input) else None


def _can_move(node: fx.Node, to: fx.Node, ignored: list[fx.Node]) -> bool:
    resize = _resize_of(node)
    if resize is None or len(node.users) > 1 or _is_weight(resize.input):
        return False
    return first_obstacle(node, to, ignored) is None


def _moved(terms: Any, resizes: Any, to: fx.Node) -> list[fx.Node]:
    return [emit(to, Resize, *_resize_of(x) or ()) if x in resizes else x for x in terms]


def _may_be_last(node: fx.Node) -> bool:
    """Also where torch's would not be, if that shows nowhere."""
    users = uses_of(node, False)
    return is_last(node) or (bool(users) and all(convolves(u, node) and is_last(u) for u in users))


def _is_weight(node: fx.Node) -> bool:
    """If read later, its gradient would take another turn among the exchanges."""
    return isinstance(value_of(node), nn.Parameter)
