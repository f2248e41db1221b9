"""Parity: does the artifact compute what the model does? A `Backend` runs the artifact."""
