"""Version 1 has no structures: torch took dicts and lists apart, and wrote their keys as text."""

from collections.abc import Callable
from typing import Any

from ._distributed import DistributedFolder


def tree_of(folder: DistributedFolder, name: str, stored: Callable[[str], Any]) -> Any:
    is_model = name == "model"
    prefix, depth = ("model.", 1) if is_model else (f"{name}.state.", 3)
    tree: dict[Any, Any] = {}
    for key in (key for key in folder.entries if key.startswith(prefix)):
        flat = key.removeprefix(prefix).split(".", 0 if is_model else 1)
        *path, last = folder.paths.get(key, ())[depth:] or flat
        node = tree
        for step in path:
            node = node.setdefault(step, _Branch())
        node[last] = stored(key) if folder.is_tensor(key) else folder.value(key)
    tree = {key: _with_lists(value) for key, value in tree.items()}
    return tree if is_model else {"state": {int(j) if j.isdigit() else j: tree[j] for j in tree}}


class _Branch(dict[Any, Any]):
    """A dict, or with numbers as its keys a list, that torch took apart."""


def _with_lists(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if all(isinstance(key, int) for key in node):
        return [
            _with_lists(node.get(i, {})) for i in range(max(node) + 1)
        ]  # it dropped empty dicts
    return {key: _with_lists(value) for key, value in node.items()}


def with_keys_of(present: Any, saved: Any) -> Any:
    """Takes the types of the keys, and the empty dicts, from the module's `present` extra state."""
    if not isinstance(present, dict) or not isinstance(saved, dict):
        return saved
    keys = {str(key): key for key in present}
    named = {keys.get(key, key): value for key, value in saved.items()}
    for key, value in present.items():
        if isinstance(value, dict):
            named[key] = with_keys_of(value, named.get(key, {}))
    return named
