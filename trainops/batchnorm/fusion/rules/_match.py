"""One layer of a graph, and what the rules have given it so far."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ...paths._call import Call, Outcome
from ._graph import first_obstacle, line_of, name_of, recognise, uses_of
from ._spellings import is_identity


@dataclass(eq=False)
class Match:
    node: fx.Node
    call: Any  # a Call, with nodes for tensors
    end: fx.Node  # the node whose value the fused call gives
    place: fx.Node  # where that call runs. If after the layer, the layer only begins in its own.
    taken: list[fx.Node] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    reason: str = ""
    host: "Match | None" = None  # a later layer, which adds this one's output to its own
    guest: "Match | None" = None  # the earlier of such a pair
    defers: bool = False  # its readers apply it

    def next_use(self) -> fx.Node | None:
        """The only use of the value so far, past any dropout that does nothing."""
        while len(uses := uses_of(self.end, with_sizes=self.place is not self.node)) == 1:
            if not recognise(is_identity, uses[0]):
                return uses[0]
            self.take(uses[0])
        if uses:
            self.refuse("its output has several uses", uses[-1])
        return None

    def take(self, node: fx.Node, name: str = "", **changes: Any) -> None:
        self.call, self.end = self.call._replace(**changes), node
        self.taken.append(node)
        self.after += [name] if name else []

    def is_clear(self, start: fx.Node, end: fx.Node) -> bool:
        """Whether work can move from one to the other."""
        if (obstacle := first_obstacle(start, end, self.taken)) is not None:
            self.refuse(f"{name_of(obstacle)} comes between, and may change a tensor", obstacle)
        return obstacle is None

    def refuse(self, cause: str, node: fx.Node) -> None:
        line = line_of(node) or line_of(self.node)
        self.reason = self.reason or (f"{cause} ({line})" if line else cause)

    def final_call(self) -> Call:
        parts = [*self.before, "bn", *self.after] if self.before else self.after
        return self.call._replace(outcome=Outcome("+".join(parts), self.reason))
