"""What a plan was made from, in a form that is quick to check again."""

from itertools import chain, repeat
from operator import contains, is_, itemgetter
from typing import Any

from torch import nn

from ...runtime import _torch_private as private

_ABSENT = object()
_tables = itemgetter(private.CHILDREN, *private.HOOK_TABLES)


class Facts:
    """Attributes by identity, and of some modules all that decides what calling them does."""

    def __init__(self) -> None:
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._inherited: dict[tuple[int, str], tuple[nn.Module, str]] = {}
        self.modules: list[nn.Module] = []

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, _ABSENT)
        self._attributes[id(owner), name] = owner, name, value
        return value

    def entry(self, table: dict[str, Any], name: str) -> Any:
        view = _View()
        view.__dict__ = table
        value = table.get(name, _ABSENT)
        self._attributes[id(table), name] = view, name, value
        return value

    def module(self, module: nn.Module) -> None:
        self.attribute(module.__class__, "__call__")
        self.inherited(module, "forward")
        self.modules.append(module)

    def inherited(self, module: nn.Module, name: str) -> None:
        """A member of its class, and whether the module has one of its own."""
        self.attribute(module.__class__, name)
        self._inherited[id(module), name] = module, name

    def add(self, other: "Facts") -> None:
        self._attributes |= other._attributes
        self._inherited |= other._inherited
        self.modules += other.modules

    def seal(self) -> None:
        """The first module, which holds the facts, is a weak proxy."""
        root, *others = self.modules
        self.attribute(root, "__class__")
        self._owners, self._names, self._values = zip(*self._attributes.values(), strict=True)
        self._heirs, self._members = zip(*self._inherited.values(), strict=True)
        self._root, self._others = root, list(dict.fromkeys(others))
        self._states = [vars(module) for module in self._others]
        self._ordered = [private.children(m) for m in self.modules if isinstance(m, nn.Sequential)]
        self._found = self._find()
        for index, tables in enumerate(self._found[: len(self._states) + 1]):
            self._found[index] = tuple(dict(table.items()) for table in tables)

    def hold(self) -> bool:
        now = map(getattr, self._owners, self._names, repeat(_ABSENT))
        return all(map(is_, now, self._values)) and self._find() == self._found

    def _find(self) -> list[Any]:
        states = self._states
        return [
            _tables(vars(self._root)),
            *map(_tables, states),
            *map(contains, map(vars, self._heirs), self._members),
            *map(dict.get, states, repeat(private.CALL_OVERRIDE)),
            *map(type, self._others),
            *chain.from_iterable(self._ordered),
        ]


class _View:
    """Has the entries of a dict as attributes."""
