"""The public interface as plain data, so that a release's can be stored and compared."""

import dataclasses
import importlib
import inspect

import torch
import typer

PACKAGES = (
    "trainops",
    "trainops.functional",
    "trainops_export",
    "trt_plugins",
)
_OURS = ("trainops", "trt_plugins")
_SPECIAL = ("__init__", "__call__", "__enter__", "__exit__")


def signatures():
    """By dotted name: the parameters of a callable, or None for any other attribute."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = _parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found.update((f"{path}.{key}", entry) for key, entry in _members(value))
    return found


def _members(cls):
    for base in reversed(cls.__mro__):
        if base.__module__.startswith(_OURS):
            for name, value in vars(base).items():
                if not name.startswith("_") or name in _SPECIAL:
                    yield name, _parameters(value) if inspect.isfunction(value) else None
    if dataclasses.is_dataclass(cls):
        yield from ((field.name, None) for field in dataclasses.fields(cls))


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flags(app):
    """By command, each flag or numbered argument: [takes a value, repeats, required, default]."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        found[name] = {
            flag: [not getattr(p, "is_flag", False), p.multiple, p.required, repr(p.default)]
            for p in command.params
            for flag in (
                [f"argument {arguments.index(p)}"] if p in arguments else p.opts + p.secondary_opts
            )
        }
    return found


def schemas():
    importlib.import_module("trainops")
    return {
        schema.name: str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("trainops::")
    }
