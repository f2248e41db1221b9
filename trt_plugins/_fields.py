"""A plugin's fields as ONNX nodes and engines store them.

Each is one int32 or one float32, since nothing else arrives intact everywhere: the ONNX parser cuts
integers to 32 bits, and under NumPy 2 the bindings of TensorRT 10 repeat an array's first element.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import PluginError

Value = int | float

# Engines look plugins up by name and `plugin_version`, which therefore never change. This number
# travels with the fields instead. Raise it when their meaning changes, and keep reading the old.
VERSION = 1


def to_arrays(fields: Mapping[str, Value]) -> dict[str, np.ndarray]:
    return {
        name: np.array([value], np.int32 if isinstance(value, int) else np.float32)
        for name, value in {"version": VERSION, **fields}.items()
    }


def to_collection(trt: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The result points into `arrays`, which must outlive it."""
    return trt.PluginFieldCollection(
        [
            trt.PluginField(name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
            for name, array in arrays.items()
        ]
    )


def from_collection(collection: Any, defaults: Mapping[str, Value]) -> dict[str, Value]:
    """Copies the values out, since TensorRT frees its memory after the call."""
    arrays = {field.name: field.data for field in collection if field.size}
    version = int(arrays.pop("version", [VERSION])[0])
    if version > VERSION:
        raise PluginError(
            f"its fields have version {version}, and this release reads up to {VERSION}. "
            "Upgrade trainops."
        )
    for name, array in arrays.items():
        if name not in defaults or array.size != 1:
            raise PluginError(
                f"the field {name!r} does not fit: it takes one number each for {list(defaults)}."
            )
    return {name: type(defaults[name])(array.item()) for name, array in arrays.items()}
