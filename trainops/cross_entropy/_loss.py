"""Released pickles name this module."""

from ..loss._sharded import ShardedCrossEntropyLoss

__all__ = ["ShardedCrossEntropyLoss"]
