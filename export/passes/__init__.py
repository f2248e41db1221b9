"""A graph in, and the same function out as a better graph. No pass runs the model."""
