"""Released pickles name this module."""

from .fusion._scope import Scope

__all__ = ["Scope"]
