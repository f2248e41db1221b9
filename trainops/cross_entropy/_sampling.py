"""Released pickles name this module."""

from ..training._sparse_sgd import SparseSGD

__all__ = ["SparseSGD"]
