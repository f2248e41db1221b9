"""Unpickling that builds only the listed types.

torch's own `weights_only` cannot serve: it reads neither protocol 4, nor a filled defaultdict, nor
in torch 2.16 the format from before zip files.
"""

import argparse
import codecs
import collections
import datetime
import enum
import functools
import pathlib
import pickle
import types
import uuid
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np
import torch
from torch.torch_version import TorchVersion

from ..runtime import _torch_private as private

_VALUES = (
    *(bool, int, float, complex, str, bytes, bytearray, range, slice, codecs.encode),
    *(dict, list, tuple, set, frozenset),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    *(argparse.Namespace, types.SimpleNamespace, uuid.UUID, TorchVersion),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
_PYTHON_2_NAMES = {"xrange": "range", "unicode": "str", "long": "int"}  # which protocol 2 writes
_INDEX_RECORDS = "torch.distributed.checkpoint."
_PythonUnpickler: Any = vars(pickle)["_Unpickler"]


class UntrustedError(pickle.UnpicklingError):
    """The pickle needs `name`, which is not on the list."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


def _numpy_dtype(*arguments: Any) -> np.dtype[Any]:
    if (dtype := np.dtype(*arguments)).hasobject:
        raise UntrustedError("a NumPy array of Python objects")
    return dtype


def _enum_member(owner: Any, name: Any, *others: Any) -> enum.Enum:
    """Early releases of Python 3.11 pickle a member as a call of `getattr`."""
    if others or not isinstance(owner, enum.EnumType) or name not in owner.__members__:
        raise UntrustedError("builtins.getattr")
    return owner.__members__[name]


@functools.cache
def _allowed() -> dict[str, Any]:
    allowed: dict[str, Any] = {f"{each.__module__}.{each.__qualname__}": each for each in _VALUES}
    for module in "pathlib", "pathlib._local":
        for name in "PosixPath", "PurePosixPath", "PureWindowsPath":
            allowed[f"{module}.{name}"] = getattr(pathlib, name)
        allowed[f"{module}.WindowsPath"] = pathlib.PureWindowsPath
    builders: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    for core in "numpy.core", "numpy._core":
        allowed |= {f"{core}.multiarray.{each.__name__}": each for each in builders}
        allowed[f"{core}.numeric._frombuffer"] = np.empty(0).__reduce_ex__(5)[0]
    allowed |= {"numpy.ndarray": np.ndarray, "numpy.dtype": _numpy_dtype}
    return allowed | private.names_for_weights_only()


def _allowed_by_user() -> dict[str, Any]:
    found = {}
    for entry in torch.serialization.get_safe_globals():
        value, name = entry if isinstance(entry, tuple) else (entry, None)
        found[name or f"{value.__module__}.{value.__qualname__}"] = value
    return found


# The one in Python, since the one in C cannot be kept from changing a class.
class Unpickler(_PythonUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__builtin__":
            module, name = "builtins", _PYTHON_2_NAMES.get(name, name)
        path = f"{module}.{name}"
        known = private.names_in_dcp_index() if module.startswith(_INDEX_RECORDS) else _allowed()
        if path not in known and path not in (known := _allowed_by_user()):
            if path == "builtins.getattr":
                return _enum_member
            raise UntrustedError(path)
        return known[path]

    def build_instance(self) -> None:
        if isinstance(target := self.stack[-2], type | types.FunctionType):
            raise UntrustedError(f"a change to {target.__qualname__}")
        self.load_build()

    dispatch: ClassVar[dict[int, Callable[..., None]]] = _PythonUnpickler.dispatch | {
        pickle.BUILD[0]: build_instance
    }


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for torch.load."""
    return Unpickler(file, **options).load()
