"""A traced graph in, a fused one out. One file is one rule."""
