"""Tensors in, tensors out: the arithmetic in plain torch, with no exchange. csrc/ mirrors it."""
