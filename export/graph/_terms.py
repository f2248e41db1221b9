"""What an exported file says about its own use: the sizes it is right at, and what is fixed."""

import ast
import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import CodeType
from typing import Any

import onnx_ir as ir

from ..core._errors import ExportError, explained
from ..report import Condition, TensorSpec
from ._pipeline import Pipeline

VERSION = 2  # adds `outputs` and `pipeline`. A file with neither is written as version 1.
TERMS_KEY = "trainops.terms"
_FUNCTIONS: dict[str, Any] = {
    f.__name__: f for f in (min, max, abs, round, int, float, math.floor, math.ceil, math.trunc)
}
_ARITHMETIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call, ast.Compare, ast.cmpop),
    *(ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop, ast.BinOp),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)


@dataclass
class Terms:
    conditions: list[Condition] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # of the model, in order, if any is fixed
    constants: dict[str, Any] = field(default_factory=dict)  # those that are fixed
    target: str = ""  # the runtime that Q/DQ nodes were placed for
    outputs: dict[str, str] = field(default_factory=dict)  # the name in the file of each one kept
    pipeline: Pipeline | None = None


def write_terms(model: ir.Model, terms: Terms) -> None:
    if terms == Terms():
        model.metadata_props.pop(TERMS_KEY, None)
        return
    stored = {"version": VERSION, **asdict(terms)}
    if not (terms.outputs or terms.pipeline):
        del stored["outputs"], stored["pipeline"]
        stored["version"] = 1
    model.metadata_props[TERMS_KEY] = json.dumps(stored)


def read_terms(model: ir.Model | None) -> Terms:
    if model is None or TERMS_KEY not in model.metadata_props:
        return Terms()
    with explained("The terms of use in the ONNX file are damaged", "Export it again."):
        stored = json.loads(model.metadata_props[TERMS_KEY])
        if stored.pop("version") > VERSION:
            raise ExportError("A newer trainops wrote this ONNX file. Upgrade trainops.")
        if stored.get("pipeline"):
            stored["pipeline"] = Pipeline.from_dict(stored["pipeline"])
        return Terms(**stored | {"conditions": [Condition(**c) for c in stored["conditions"]]})


def axis_sizes(specs: Iterable[TensorSpec], inputs: Mapping[str, Any]) -> dict[str, int]:
    """The size of each dynamic axis in these inputs."""
    return {
        label: size
        for spec in specs
        for label, size in zip(spec.shape, inputs[spec.name].shape, strict=False)
        if isinstance(label, str)
    }


def broken(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> list[Condition]:
    """A condition on an axis that `sizes` lacks, or one that cannot be read, is not broken."""
    return [condition for condition in conditions if not _holds(condition.rule, sizes)]


def _holds(rule: str, sizes: Mapping[str, int]) -> bool:
    code = _compiled(rule)
    try:
        return code is None or bool(eval(code, {"__builtins__": _FUNCTIONS}, dict(sizes)))
    except (NameError, TypeError, ArithmeticError):
        return True


@functools.lru_cache(4096)
def _compiled(rule: str) -> CodeType | None:
    """A rule may come from a file, so it can be nothing but arithmetic on numbers."""
    try:
        tree = ast.parse(rule, mode="eval")
    except (SyntaxError, ValueError, RecursionError):
        return None
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
        if is_text or not isinstance(node, _ARITHMETIC):
            return None
    return compile(tree, "condition", "eval")
