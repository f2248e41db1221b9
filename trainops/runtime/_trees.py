"""Nested dicts, lists and tuples, as state dicts hold them.

Stored files count on this order of the leaves. That of torch's pytree depends on its version and
on what has been imported.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

KeyPath = tuple[Any, ...]


def map_leaves(function: Callable[[KeyPath, Any], Any], tree: Any, path: KeyPath = ()) -> Any:
    """A copy of `tree` with `function(path, leaf)` in the place of each leaf."""
    kind = type(tree)
    if kind is tuple:
        return tuple(map_leaves(function, item, (*path, i)) for i, item in enumerate(tree))
    if kind not in (dict, OrderedDict, defaultdict, list, deque):
        return function(path, tree)
    mapped = copy.copy(tree)
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        mapped[key] = map_leaves(function, item, (*path, key))
    return mapped


def leaves(tree: Any) -> list[tuple[KeyPath, Any]]:
    found: list[tuple[KeyPath, Any]] = []
    map_leaves(lambda *leaf: found.append(leaf), tree)
    return found


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
