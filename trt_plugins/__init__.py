"""TensorRT plugins on pycuda. Call `register()` before loading an engine that holds them."""

from ._errors import PluginError, raise_if_failed
from ._registry import register

__all__ = ["PluginError", "raise_if_failed", "register"]
