"""A graph in; the same with its batch norms folded into the layers around them, and a report.

`_rules.py` lists what they can pass through.
"""

from ._pass import fold_graph

__all__ = ["fold_graph"]
