"""Finds the live objects of a class. Neither a module nor a parameter knows what holds it."""

import gc
from typing import TypeVar

_Object = TypeVar("_Object")


def instances_of(kind: type[_Object]) -> list[_Object]:
    """Takes some tens of milliseconds, and includes garbage that is still to be collected."""
    # isinstance would ask proxies and lazy modules for their __class__.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
