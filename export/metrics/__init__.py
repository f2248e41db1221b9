"""A model, a `Backend` and samples in; the task's own figure for both, and pictures of it, out."""
