"""Released pickles name this module."""

from .runtime._groups import GroupHandle

__all__ = ["GroupHandle"]
