"""Released pickles name this module."""

from ._converted import SyncBNAct
from ._layer import SyncBN

__all__ = ["SyncBN", "SyncBNAct"]
