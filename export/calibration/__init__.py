"""A graph and samples in; ranges, and the graph quantised within an accuracy budget, out."""
