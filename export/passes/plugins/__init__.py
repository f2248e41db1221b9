"""A graph of standard nodes in; one with nodes for the TensorRT plugins out, and back."""
