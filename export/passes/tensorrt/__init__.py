"""A graph in; the same function out, in operators that TensorRT builds without a plugin."""
