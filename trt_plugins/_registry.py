"""Joins the plugins to an edition of TensorRT and to its registry."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from . import _fields
from ._batch_norm import BatchNorm
from ._cross_entropy import CrossEntropy
from ._errors import PluginError, keep_failure
from ._plugin import Plugin, fields_of
from ._probe import ParityProbe

PLUGINS = (BatchNorm, ParityProbe, CrossEntropy)
_EDITIONS = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")


def register(tensorrt: ModuleType | None = None) -> None:
    """Makes the plugins known to TensorRT. Calling it again does no harm.

    `tensorrt` is the module `tensorrt`, `tensorrt_rtx` or `tensorrt_lean`. The default is the one
    that is already imported, or else the first that is installed.
    """
    creators(tensorrt or find_tensorrt())


def find_tensorrt() -> ModuleType:
    for name in sorted(_EDITIONS, key=lambda name: name not in sys.modules):
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise PluginError(
        "TensorRT is not installed. Run `pip install tensorrt`; "
        "tensorrt-rtx and tensorrt-lean serve as well."
    )


@functools.cache  # Also keeps the creators alive: the registry holds only pointers.
def creators(trt: ModuleType) -> dict[str, Any]:
    """The registered creators, by plugin name."""
    made = {plugin.name: _creator(trt, plugin) for plugin in PLUGINS}
    for creator in made.values():
        trt.get_plugin_registry().register_creator(creator, "")
    return made


def _creator(trt: Any, plugin: type[Plugin]) -> Any:
    interfaces = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    bound: Any = type(plugin.__name__, (plugin, *interfaces), {"trt": trt})
    defaults = fields_of(plugin)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = plugin.name, "1", ""
            self.arrays = _fields.to_arrays(defaults)
            self.field_names = self.fields = _fields.to_collection(trt, self.arrays)

        def create_plugin(self, layer: str, fields: Any, phase: Any) -> Plugin:
            with keep_failure(layer):
                return bound.create(layer, _fields.from_collection(fields, defaults))

    return Creator()
