"""Loads a .pt2 file without running code from it.

torch unpickles some of its parts, evaluates its sizes, and writes its names and guards into Python
source. So each part is first held against what torch.export.save writes for a plain model.
"""

import ast
import io
import json
import logging
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..core._errors import ExportError, explained
from ..core._files import PathLike, existing_file

_PLAIN_PARTS = re.compile(
    r"data/(weights/weight|constants/tensor)_\d+|archive_(format|version)|byteorder|\.data/\w+"
    r"|extra/.+"
)
_DESCRIPTIONS = re.compile(r"models/\w+\.json|data/\w+/\w+_config\.json")
_OPERATORS = re.compile(
    r"torch\.ops\.(aten|prims|torchvision|trainops|quantized_decomposed)"
    r"\.(?!from_file\.|save\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_\w+)"
    r"|torch\.sym_[a-z]+|math\.[a-z]\w*"
    r"|_operator\.(getitem|add|sub|mul|(true|floor)div|mod|pow|neg|pos|[lg][te]|eq|ne|and_|or_)"
)
_WORDS = re.compile(r"[\w.:@+ /-]*")  # which can end no string and call nothing
_NEVER_RUN = {"stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack", "from_node"}
_NEVER_RUN |= {"custom", "torch_version"}
_SIZE_NAMES = re.compile(
    r"torch|sym_[a-z]+|[a-z]{1,3}\d+|floor|ceil|ceiling|trunc|round|min|max|abs|int|float|math"
    r"|true|false|oo|int_oo|inf|size|stride|storage_offset"
)
_SIZE_SYNTAX = (
    *(ast.Expression, ast.Load, ast.Call, ast.keyword, ast.Subscript, ast.Tuple, ast.IfExp),
    *(ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop),
    *(ast.BinOp, ast.operator),
)


class _MayRunCode(Exception):
    pass


def load_program(path: PathLike, allow_pickle: bool) -> torch.export.ExportedProgram:
    path, before = existing_file(path, "program"), logging.root.manager.disable
    logging.disable(logging.ERROR)  # torch logs a traceback and then raises, or a broken warning
    try:
        with explained(f"{path} is cut short, or torch.export.save did not write it"):
            try:
                if not allow_pickle:
                    _check_archive(path)
            except _MayRunCode as part:
                raise ExportError(
                    f"{path} holds {str(part)[:80]!r}, and loading that can run any code. If you "
                    "trust the file, pass --allow-pickle."
                ) from None
            return torch.export.load(path)
    finally:
        logging.disable(before)


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if _DESCRIPTIONS.fullmatch(name):
                _check(json.loads(archive.read(member)), "", False)
            elif name.startswith("data/sample_inputs/"):
                try:
                    if content := archive.read(member):
                        torch.load(io.BytesIO(content), "cpu", weights_only=True)
                except pickle.UnpicklingError:
                    raise _MayRunCode(member.filename) from None
            elif not _PLAIN_PARTS.fullmatch(name):
                raise _MayRunCode(member.filename)


def _check(content: Any, key: str, in_node: bool) -> None:
    """A node's text arguments are quoted when they become source. The graph's inputs are not."""
    if key in _NEVER_RUN and isinstance(content, str):
        return
    if isinstance(content, dict):
        if content.get("use_pickle") or content.keys() & {"default_factory_module", "__enum__"}:
            raise _MayRunCode(content.get("path_name", "a Python object"))
        for name, value in content.items():
            _check(name, "expr_str" if key == "range_constraints" else "", False)
            _check(value, name, name == "nodes" or (in_node and name != "graph"))
    elif isinstance(content, list):
        for item in content:
            _check(item, key, in_node)
    elif isinstance(content, str):
        if key in ("in_spec", "out_spec", "context") and content.startswith(("[", "{", '"')):
            return _check(json.loads(content), "context", False)
        if key in ("expr_str", "guards_code"):
            is_plain = _is_arithmetic(content)
        elif key == "as_operator" or (key == "target" and in_node):
            is_plain = bool(_OPERATORS.fullmatch(content))
        else:
            is_plain = (in_node and key.startswith("as_string")) or bool(_WORDS.fullmatch(content))
        if not is_plain:
            raise _MayRunCode(content)


def _is_arithmetic(text: str) -> bool:
    """sympy evaluates a string that a function is given, so those can only be names or numbers."""
    tree = ast.parse(text, mode="eval")
    keys = {node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) if name[0].isupper():  # sympy's classes, and L for the inputs
                is_plain = True
            case ast.Name(name) | ast.Attribute(_, name):
                is_plain = bool(_SIZE_NAMES.fullmatch(name))
            case ast.Constant(str(value)):
                pattern = r"\w+" if node in keys else r"[a-z]{1,3}\d+|[\d.e+-]+"
                is_plain = bool(re.fullmatch(pattern, value))
            case _:
                is_plain = isinstance(node, (ast.Constant, *_SIZE_SYNTAX))
        if not is_plain:
            return False
    return not set(text) & set('"#\\\n')
