"""A plugin's fields as ONNX nodes and engines store them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import PluginError

Value = int | float | str

# Engines look plugins up by name and `plugin_version`, which therefore never change. This number
# travels with the fields instead. Raise it when their meaning changes, and keep reading the old.
VERSION = 1
_FIELD_TYPES = {"int64": "INT64", "float32": "FLOAT32", "int8": "CHAR"}


def to_arrays(fields: Mapping[str, Value]) -> dict[str, np.ndarray]:
    return {name: _to_array(value) for name, value in {"version": VERSION, **fields}.items()}


def to_collection(trt: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The result points into `arrays`, which must outlive it."""
    return trt.PluginFieldCollection(
        [
            trt.PluginField(
                name, array, getattr(trt.PluginFieldType, _FIELD_TYPES[array.dtype.name])
            )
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
    if unknown := arrays.keys() - defaults.keys():
        raise PluginError(f"it has no field {min(unknown)!r}. Its fields are {list(defaults)}.")
    return {name: _from_array(array, type(defaults[name])) for name, array in arrays.items()}


def _to_array(value: Value) -> np.ndarray:
    if isinstance(value, str):
        return np.frombuffer(value.encode() + b"\0", np.int8).copy()
    return np.array([value], np.int64 if isinstance(value, int) else np.float32)


def _from_array(array: np.ndarray, kind: type[Value]) -> Value:
    return array.tobytes().rstrip(b"\0").decode() if kind is str else kind(array.item())
