"""Released pickles name this module."""

from .conversion._plain import PlainBatchNorm

__all__ = ["PlainBatchNorm"]
