"""Released pickles name this module."""

from ..head._classifier import ShardedClassifier

__all__ = ["ShardedClassifier"]
