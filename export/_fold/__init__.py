"""Folds batch norms into the layers around them. `_rules.py` lists what they can pass through."""

from ._pass import fold_graph

__all__ = ["fold_graph"]
