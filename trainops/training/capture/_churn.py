"""Finds the value that is new so often that no graph ever gets its turn."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

MOST_NEW_VALUES = 8
_REPLAYS_FOR_A_GRAPH = 20  # this many pay for one capture


class Churn:
    def __init__(self) -> None:
        self._last: Mapping[str, Hashable] = {}
        self._seen: dict[str, set[int]] = defaultdict(set)
        self._debts: dict[str, tuple[float, int]] = {}

    def blame(self, values: Mapping[str, Hashable], replays: int) -> str:
        """Takes the values of a call that is like none before. Returns a name, or nothing."""
        blamed = ""
        for name, value in values.items() if self._last else ():
            if value != self._last.get(name) and hash(value) not in self._seen[name]:
                self._seen[name].add(hash(value))
                if self.owes(name, replays) >= MOST_NEW_VALUES:
                    self._seen[name].clear()
                    blamed = blamed or name
        self._last = values
        return blamed

    def owes(self, name: str, replays: int) -> float:
        """Charges `name` with one more graph. Returns those that replays have not paid for."""
        debt, then = self._debts.get(name, (0.0, replays))
        debt = max(debt - (replays - then) / _REPLAYS_FOR_A_GRAPH, 0) + 1
        self._debts[name] = debt, replays
        return debt
