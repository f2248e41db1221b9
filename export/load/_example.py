"""The example that a model is traced on, and made-up data where the user has none."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from trainops.runtime._torch_private import TorchDispatchMode, named_arguments

from ..core._errors import ExportError
from ..report import TensorSpec
from ._columns import check_data_file, open_columns, open_file, possible_inputs
from ._declared import declared_by
from ._fit import Size
from ._inputs import (
    Inputs,
    Tensors,
    as_specs,
    as_tensor,
    check_size,
    named_inputs,
    parameters_of,
    random_example,
    with_batch,
)
from ._samples import Data, Samples, as_folder, open_samples
from ._torch_model import Model, inference_copy, run_model, runs, user_module

MOST_TOKENS = 1024
_MOST_SAMPLES = 64


@dataclass
class Example:
    model: Model
    inputs: Tensors
    shapes: list[TensorSpec]  # if the values are made up
    data: Data | None
    picture_size: Size | None = None

    def samples_for(self, specs: list[TensorSpec]) -> Samples:
        """The data for a graph that was traced on this example."""
        if self.data is not None:
            return open_samples(self.data, specs, user_module(self.model), self.picture_size)
        if self.shapes:
            return random_samples(self.model, self.shapes, specs)
        return replace(open_samples(list(self.inputs.values()), specs), is_example=True)


def example_for(model: Model, given: Inputs | None, data: Data | None) -> Example:
    module = inference_copy(model)
    if given is None and isinstance(model, torch.export.ExportedProgram) and model.example_inputs:
        args, kwargs = model.example_inputs
        given = [*args, *kwargs.values()]
    if isinstance(data, str | os.PathLike) and not as_folder(data):
        check_data_file(data)
    if given is None and data is not None:
        return Example(model, _first_sample(data, module), [], data)
    shapes = declared_inputs(module) if given is None else as_specs(given)
    inputs = named_inputs(module, random_example(shapes) if shapes else given)  # type: ignore[arg-type]
    example = Example(model, inputs, shapes, data)
    if as_folder(data):  # a folder that cannot serve is refused before the tracing
        types = {name: str(x.dtype).removeprefix("torch.") for name, x in inputs.items()}
        specs = [TensorSpec(name, types[name], [*x.shape]) for name, x in inputs.items()]
        first = example.samples_for(specs).fetch(0)[specs[0].name]
        example.picture_size = first.shape[-2], first.shape[-1]
        example.inputs = {specs[0].name: first.expand_as(inputs[specs[0].name]).contiguous()}
    return example


def _first_sample(data: Data, module: nn.Module) -> Tensors:
    if as_folder(data):
        spec = TensorSpec("", "float32", ["batch", "channels", "height", "width"])
        return named_inputs(module, open_samples(data, [spec], module).fetch(0)[""])
    found = open_file(data) if isinstance(data, str | os.PathLike) else open_columns(data)
    if isinstance(found, Mapping):
        found = possible_inputs(found)
        taken = parameters_of(module, positional=False)
        found = {name: column for name, column in found.items() if name in taken} or found
    columns = list(found.values()) if isinstance(found, Mapping) else found

    def named(values: list[torch.Tensor]) -> Tensors:
        has_names = isinstance(found, Mapping) and not all(n.startswith("arr_") for n in found)
        return named_inputs(module, dict(zip(found, values, strict=True)) if has_names else values)  # type: ignore[arg-type]

    for column in columns:
        check_size(column.shape[1:])
    first = named([as_tensor(c.read(slice(1) if c.shape else ...)) for c in columns])
    if not runs(module, first) and all(math.prod(column.shape) < 2**24 for column in columns):
        whole = named([as_tensor(column.read(...))[None] for column in columns])
        if runs(module, whole):  # it was one sample, saved without its batch axis
            return whole
    return first


def declared_inputs(module: nn.Module) -> list[TensorSpec]:
    """What the models of timm, torchvision and Hugging Face say that they take."""
    if getattr(module, "main_input_name", "") == "input_ids":
        return [TensorSpec(name, "int64", [1, 16]) for name in ("input_ids", "attention_mask")]
    if size := getattr(module, "pretrained_cfg", {}).get("input_size"):
        return [TensorSpec("", "float32", [1, *size])]
    if declared := declared_by(module):
        return [TensorSpec("", "float32", [1, *declared.apply(Image.new("RGB", (320, 320))).shape])]
    raise ExportError("An example input is needed: give --input, like 1x3x224x224, or --data.")


def random_samples(model: Model, shapes: Sequence[TensorSpec], specs: list[TensorSpec]) -> Samples:
    """Made-up data of the given shapes, for a graph whose inputs are `specs`."""
    values = random_example(shapes)
    samples, remark = open_samples(values, specs), ""
    if any("int" in spec.dtype for spec in specs):
        first = next(samples.batches()).inputs
        wide, remark = _with_tokens(inference_copy(model), first, samples.batched)
        samples = open_samples(wide, specs) if remark else samples
    return replace(samples, description=f"random inputs{remark}", is_example=True)


def _with_tokens(module: nn.Module, inputs: Tensors, batched: list[str]) -> tuple[Tensors, str]:
    """The inputs with indices that spread over the tables that they look up, and a word on it."""
    tables = {name: rows for name in inputs if (rows := _table_size(module, inputs, name)) > 2}
    if not tables:
        return inputs, ""
    wide, generator = dict(inputs), torch.Generator().manual_seed(0)
    if lengths := [inputs[name][0].numel() for name in tables if name in batched]:
        needed = math.ceil(min(max(tables.values()), MOST_TOKENS) / min(lengths))
        wide = with_batch(inputs, batched, max(len(inputs[batched[0]]), min(needed, _MOST_SAMPLES)))
    for name, rows in tables.items():
        x = wide[name]
        spread = torch.linspace(0, rows - 1, x.numel(), dtype=torch.float64).round().to(x.dtype)
        wide[name] = spread[torch.randperm(x.numel(), generator=generator)].view(x.shape)
    if not runs(module, wide | {name: wide[name][: len(inputs[name])] for name in batched}):
        return inputs, ", with indices of 0 and 1 only, as the model fails on others"
    counts = (f"{len(wide[n].unique()):,} of {rows:,} tokens in {n}" for n, rows in tables.items())
    return wide, f", with {', '.join(counts)}"


def _table_size(module: nn.Module, inputs: Tensors, name: str) -> int:
    """An input is a table's index if that moves by one wherever 0 and 1 are swapped in it."""
    x = inputs[name]
    if x.dtype not in (torch.int64, torch.int32, torch.int16):
        return 0
    before, after = (_lookups(module, inputs | {name: values}) for values in (x, 1 - x))
    sizes = [
        rows - int(torch.minimum(one, other).max())
        for (rows, one), (_, other) in zip(before, after, strict=False)
        if one.shape == other.shape and one.numel() and ((one - other).abs() == 1).all()
    ]
    return min(*sizes, torch.iinfo(x.dtype).max) if sizes else 0


def _lookups(module: nn.Module, inputs: Tensors) -> list[tuple[int, torch.Tensor]]:
    found = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if "embedding" in op.name() and "weight" in (given := named_arguments(op, args)):
                found.append((len(given["weight"]), given["indices"].clone()))
            return op(*args, **(kwargs or {}))

    try:
        with Watcher():
            run_model(module, inputs)
    except Exception:  # what was seen until then still holds
        return found
    return found
