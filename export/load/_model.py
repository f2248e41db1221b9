"""Builds the model that a MODEL argument names."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..core._errors import ExportError, explained, listing
from ..core._files import existing_file
from ._checkpoint import is_averaged
from ._declared import TRANSFORM_KEY
from ._program_file import load_program

_FORMS = (
    "file.py:factory, package.module:factory, timm:NAME, torchvision:NAME, hf:NAME or a saved model"
)


def load_model(
    spec: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    pretrained: bool = True,
    allow_pickle: bool = False,
    ema: bool = False,
    key: str | None = None,
) -> torch.nn.Module | torch.export.ExportedProgram:
    """Builds file.py:factory, package.module:factory, timm:NAME, torchvision:NAME or hf:NAME.

    Or it loads a .pt2 file, or with `allow_pickle` a whole pickled model, which can run any code.
    `arguments` go to the factory. `pretrained` lets the libraries download weights. `ema` and
    `key` choose among several models in one pickle. `#model.encoder` after any of these names a
    part of the model.
    """
    spec, part = split_part(spec)
    if part:
        options: dict[str, Any] = {"allow_pickle": allow_pickle, "ema": ema, "key": key}
        return part_of(load_model(spec, arguments, pretrained=pretrained, **options), part)
    arguments = dict(arguments or {})
    if spec.lower().endswith(".pt2"):
        if arguments:
            raise ExportError("A .pt2 file takes no factory arguments.")
        return load_program(spec, allow_pickle)
    library, _, name = spec.partition(":")
    if library in ("timm", "torchvision") and name:
        return _from_library(library, name, arguments, pretrained)
    if library == "hf" and name:
        return _from_hugging_face(name, arguments, pretrained)
    if Path(spec).expanduser().is_file() and not spec.endswith(".py"):
        if arguments:
            raise ExportError("A pickled model takes no factory arguments.")
        return _unpickled(Path(spec).expanduser(), allow_pickle, ema, key)
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ExportError(f"MODEL must be {_FORMS}, not {spec!r}. A checkpoint goes in --weights.")
    found = _defined(source, name)
    if isinstance(found, torch.nn.Module):
        if arguments:
            raise ExportError(f"{spec} is already a model, so it takes no factory arguments.")
        return found
    with explained(f"{spec} failed"):
        model = found(**arguments)
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"{spec} must return an nn.Module, not {type(model).__name__}.")
    return model


def split_part(spec: str) -> tuple[str, str]:
    found = re.fullmatch(r"(.+)#(\w+(?:\.\w+)*)", spec)
    return (found[1], found[2]) if found and not os.path.exists(spec) else (spec, "")


def part_of(model: Any, part: str) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise ExportError("A .pt2 file has no parts left to name.")
    modules = dict(model.named_modules(remove_duplicate=False))
    if part not in modules:
        last = part.rpartition(".")[2]
        like = [name for name in modules if name.rpartition(".")[2] == last]
        others = like or [name for name in modules if name and name.count(".") < 2]
        raise ExportError(f"The model has no part {part}. It has {listing(others, 8)}.")
    return modules[part]


def load_function(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if not callable(found := _defined(source, name)):
        raise ExportError(f"{spec} is not a function.")
    return found


def _defined(source: str, name: str) -> Any:
    found = _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ExportError(f"{source} defines no {name}.")
        found = getattr(found, part)
    return found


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
        model = builder(**defaults | arguments)
        known = package.models.get_model_weights(name)
        weights = known.verify(arguments.get("weights")) or getattr(known, "DEFAULT", None)
        if weights is not None:
            vars(model)[TRANSFORM_KEY] = weights.transforms()
        return model


def _from_hugging_face(name: str, arguments: dict[str, Any], pretrained: bool) -> Any:
    """With the head that it was saved with."""
    with explained("Cannot import transformers", "Run: pip install transformers"):
        import transformers
    name = os.path.expanduser(name)
    with explained(f"transformers cannot load {name}", "Check the name or the folder."):
        config, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **arguments
        )
        config.use_cache = False  # a cache is an object, which no graph can return
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        if not pretrained:
            return getattr(kind, "from_config", kind)(config)
        unused.pop("name_or_path", None)
        model, info = kind.from_pretrained(name, config=config, output_loading_info=True, **unused)
    if missing := sorted(k for k in info["missing_keys"] if not k.endswith("num_batches_tracked")):
        raise ExportError(f"{name} lacks {listing(missing)}, which would be random. Add --weights.")
    return model


def _unpickled(path: Path, allow_pickle: bool, ema: bool, key: str | None) -> torch.nn.Module:
    if not allow_pickle:
        raise ExportError(
            f"If {path} is a whole pickled model that you trust, pass --allow-pickle: loading it "
            "can run any code. A checkpoint goes in --weights."
        )
    _search_in(Path.cwd())
    fix = "It must be whole, and its classes importable: install them, or run in their folder."
    with explained(f"Cannot unpickle {path}", fix):
        content = torch.load(existing_file(path, "model"), "cpu", weights_only=False)
    entries = content if isinstance(content, Mapping) else {"model": content}
    models = {str(n): m for n, m in entries.items() if isinstance(m, torch.nn.Module)}
    if not models:
        raise ExportError(f"{path} holds no whole model. A checkpoint goes in --weights.")
    chosen = [name for name in models if is_averaged(name) == ema] or ([] if ema else list(models))
    chosen = chosen if key is None else [name for name in models if name == key]
    if len(chosen) != 1:
        raise ExportError(f"{path} holds {listing(list(models), 6)}. Choose with --weights-key.")
    return models[chosen[0]]


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(source: str) -> Any:
    """As `python file.py` or `python -m` would, this lets the code import its neighbours."""
    is_file = source.endswith(".py")
    folder = existing_file(source, "model file").resolve().parent if is_file else Path.cwd()
    _search_in(folder)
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
