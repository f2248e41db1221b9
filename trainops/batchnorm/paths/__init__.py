"""A call in, its output out: by C++ nodes, by one pair of ops, or in plain torch."""
