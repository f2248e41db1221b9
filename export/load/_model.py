"""Builds the model that a MODEL argument names."""

import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..core._errors import ExportError, explained
from ..core._files import existing_file

_FORMS = "file.py:factory, package.module:factory, timm:NAME, torchvision:NAME or a .pt2 file"


def load_model(
    spec: str, arguments: Mapping[str, Any] | None = None, *, pretrained: bool = True
) -> torch.nn.Module | torch.export.ExportedProgram:
    """Builds file.py:factory, package.module:factory, timm:NAME, torchvision:NAME or a .pt2 file.

    `arguments` go to the factory. `pretrained` lets timm and torchvision download weights.
    """
    arguments = dict(arguments or {})
    if spec.lower().endswith(".pt2"):
        if arguments:
            raise ExportError("A .pt2 file takes no factory arguments.")
        return _load_program(spec)
    library, _, name = spec.partition(":")
    if library in ("timm", "torchvision") and name:
        return _from_library(library, name, arguments, pretrained)
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ExportError(f"MODEL must be {_FORMS}, not {spec!r}. A checkpoint goes in --weights.")
    found = _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ExportError(f"{source} defines no {name}.")
        found = getattr(found, part)
    if isinstance(found, torch.nn.Module):
        if arguments:
            raise ExportError(f"{spec} is already a model, so it takes no factory arguments.")
        return found
    with explained(f"{spec} failed"):
        model = found(**arguments)
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"{spec} must return an nn.Module, not {type(model).__name__}.")
    return model


def _load_program(spec: str) -> torch.export.ExportedProgram:
    path, logger = existing_file(spec, "program"), logging.getLogger("torch.export")
    was_disabled, logger.disabled = logger.disabled, True  # it logs a traceback, then raises
    try:
        with explained(f"{path} is cut short, or torch.export.save did not write it"):
            return torch.export.load(path)
    finally:
        logger.disabled = was_disabled


def _from_library(library: str, name: str, arguments: dict[str, Any], pretrained: bool) -> Any:
    with explained(f"Cannot import {library}", f"Run: pip install {library}"):
        package = importlib.import_module(library)
    fix = "Check the name. Without a download, give a checkpoint with --weights."
    with explained(f"{library} cannot build {name}", fix):
        if library == "timm":
            return package.create_model(name, **{"pretrained": pretrained} | arguments)
        defaults: dict[str, Any] = {"weights": "DEFAULT" if pretrained else None}
        builder = package.models.get_model_builder(name)
        # Detection and segmentation models would still download a backbone.
        if not pretrained and "weights_backbone" in inspect.signature(builder).parameters:
            defaults["weights_backbone"] = None
        return builder(**defaults | arguments)


def _import(source: str) -> Any:
    """As `python file.py` or `python -m` would, this lets the code import its neighbours."""
    is_file = source.endswith(".py")
    folder = existing_file(source, "model file").resolve().parent if is_file else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with explained(f"Cannot import {source}"):
        if not is_file:
            return importlib.import_module(source)
        name = Path(source).stem
        while name in sys.modules:  # a model.py must not replace a module in use
            name += "_"
        spec = importlib.util.spec_from_file_location(
            name, folder / Path(source).expanduser().resolve().name
        )
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
