"""Fusion: Dynamo reads a forward (`_tracer.py`), and `rules/` rewrite the graph that it finds."""
