"""A training step or a module in; the same out, replayed as CUDA graphs where that is safe.

A replay runs no Python. So `_watch.py` finds the Python values that a step can read, and
`_rehearsal.py` looks at eager steps for what a graph would lose. `_director.py` decides each call.
"""
