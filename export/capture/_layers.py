"""Which nodes of a traced program are the results of its modules."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from ..graph._marks import Mark


def module_outputs(graph: fx.Graph) -> list[Mark]:
    """The nodes that are the one floating-point result of a module's call, by the nodes' names.

    Where nested modules return the same tensor, it goes to a batch norm or else the innermost.
    """
    leaving = defaultdict(list)
    calls: dict[str, dict[str, int]] = defaultdict(dict)
    for node in graph.nodes:
        example = node.meta.get("val")
        is_activation = isinstance(example, torch.Tensor) and example.is_floating_point()
        for key, (module, _) in _stack(node).items():
            calls[module].setdefault(key, len(calls[module]))
            if is_activation and any(key not in _stack(user) for user in node.users):
                leaving[key].append(node)
    marks = []
    for node in graph.nodes:
        owners = [
            ("BatchNorm" in str(kind), depth, module, key)
            for depth, (key, (module, kind)) in enumerate(_stack(node).items())
            if module and leaving.get(key) == [node]
        ]
        if owners:
            *_, module, key = max(owners)
            marks.append(Mark(node.name, module, calls[module][key], len(calls[module])))
    return marks


def _stack(node: fx.Node) -> dict[str, tuple[str, Any]]:
    """For each module call in progress, by a key unique to the call: its name and class."""
    return node.meta.get("nn_module_stack", {}) if node.op == "call_function" else {}
