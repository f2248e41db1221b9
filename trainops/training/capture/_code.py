"""Tells the user's code from that of libraries, and reads which names it mentions."""

import dis
import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD = sysconfig.get_path("stdlib")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


class UserCode:
    """All that is not installed, and the package that `home`, a module's name, belongs to."""

    def __init__(self, home: str) -> None:
        package = home.partition(".")[0]
        self._home = None if package in ("torch", "trainops") else package

    def has_file(self, file: str, module: str) -> bool:
        if module.partition(".")[0] == self._home:
            return True
        return not file.startswith((_OURS, _STANDARD, *_INSTALLED, "<frozen", "<eval_with_key"))

    def has_module(self, name: str) -> bool:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return False
        return self.has_file(getattr(sys.modules.get(name), "__file__", None) or "", name)

    def line(self) -> str:
        """The innermost line of it that is running, or nothing in autograd's own thread."""
        frame = inspect.currentframe()
        while frame := frame.f_back if frame else None:
            file = frame.f_code.co_filename
            if self.has_file(file, frame.f_globals.get("__name__") or ""):
                return f"{file}:{frame.f_lineno}"
        return ""


class Mentions(NamedTuple):
    variables: dict[str, str]  # global or free, each with the first line that names it
    globals: list[str]
    attributes: dict[str, str]  # also strings, which getattr may take
    methods: list[str]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    found = Mentions({}, [], {}, [])
    for instruction in _instructions(code):
        name, kind = instruction.argval, instruction.opname
        line = f"{code.co_filename}:{instruction.positions and instruction.positions.lineno}"
        if kind.endswith(("_GLOBAL", "_DEREF")):
            found.variables.setdefault(name, line)
            if kind.endswith("_GLOBAL") and name not in found.globals:
                found.globals.append(name)
        elif kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL|self" in instruction.argrepr):
            found.methods.append(name)
        elif kind.endswith("_ATTR") or (kind == "LOAD_CONST" and isinstance(name, str)):
            found.attributes.setdefault(name, line)
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def obstacle(cause: str, line: str, fix: str) -> str:
    """Why a step cannot be captured, as the user reads it."""
    return f"{cause}{f' ({line})' if line else ''}. {fix}"
