"""Model inputs: names, sizes as people type them, and random examples."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..core._errors import ExportError
from ..report import TensorSpec

Array = torch.Tensor | np.ndarray
Inputs = Array | Sequence[Any] | Mapping[str, Any]
Tensors = dict[str, torch.Tensor]

MAX_ELEMENTS = 2**27  # half a GiB in fp32, before any activation
_DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_ALIASES = {"": "float32", "fp32": "float32", "float": "float32", "long": "int64", "int": "int64"}
_FORM = "Write it like 1x3x224x224, or with a name and a type, like tokens=1x128:int64."


def parse_input(text: str) -> TensorSpec:
    """[NAME=]SHAPE[:DTYPE]. The name is empty if none is given."""
    found = re.fullmatch(r"(?:([^\W\d][\w.]*)\s*[=:])?([^:=]*)(?::(.*))?", text.strip())
    if found is None:
        raise ExportError(f"Cannot read the input {text!r}. {_FORM}")
    name, shape, dtype = (part.strip() for part in found.groups(""))
    sizes = re.split(r"\s*[xX\u00d7*,]\s*|\s+", shape.removeprefix("torch.Size").strip("[]() ,"))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,30}", size) for size in sizes):
        raise ExportError(f"The input {text!r} needs sizes that are positive numbers. {_FORM}")
    dtype = dtype.lower().removeprefix("torch.")
    dtype = _ALIASES.get(dtype, dtype)
    if dtype not in _DTYPES:
        raise ExportError(
            f"The type of the input {text!r} must be one of {', '.join(_DTYPES)}. "
            "For fp16 or bf16 inputs, use --precision with --cast-io."
        )
    return TensorSpec(name, dtype, [int(size) for size in sizes])


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ExportError(
            f"The input {'x'.join(map(str, shape))} has {math.prod(shape):,} values, and the "
            f"limit is {MAX_ELEMENTS:,}. Check the sizes, or take a smaller batch."
        )


def random_inputs(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    """Seeded normal values; pixels for uint8; else 0 and 1, which suit indices and masks alike."""
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for spec in specs:
        shape = [int(size) for size in spec.shape]
        check_size(shape)
        if "float" in spec.dtype:
            tensors.append(torch.randn(shape, generator=generator))
        elif spec.dtype not in _DTYPES:
            raise ExportError(f"Cannot make up values for the input {spec}. Give --data.")
        else:
            values = torch.randint(256 if spec.dtype == "uint8" else 2, shape, generator=generator)
            torch.atleast_1d(values)[..., 0] = 1  # no mask hides everything
            tensors.append(values.to(getattr(torch, spec.dtype)))
    return tensors


def random_example(specs: Sequence[TensorSpec]) -> Inputs:
    """Random inputs, by name if the specs have names."""
    tensors, names = random_inputs(specs), [spec.name for spec in specs if spec.name]
    if names and len(set(names)) < len(specs):
        raise ExportError("Give every --input a name of its own, or give none a name.")
    return dict(zip(names, tensors, strict=True)) if names else tensors


def sized(specs: Sequence[TensorSpec], size: int | None = None) -> list[TensorSpec]:
    """A graph's inputs with a batch of 2, and `size` along their other dynamic axes."""
    found = []
    for spec in specs:
        shape: list[int | str] = []
        for axis, given in enumerate(spec.shape):
            if (chosen := given if isinstance(given, int) else size if axis else 2) is None:
                raise ExportError(f"The input {spec} has no fixed size. Give --input or --data.")
            shape.append(chosen)
        found.append(TensorSpec(spec.name, spec.dtype, shape))
    return found


def as_specs(inputs: Any) -> list[TensorSpec]:
    """The inputs if they are only shapes, whose values are to be made up. Otherwise empty."""
    return [spec for spec in listed(inputs) if isinstance(spec, TensorSpec)]


def named_arguments(model: torch.nn.Module, inputs: Inputs) -> dict[str, Any]:
    """The inputs under their own names, or else under those of `forward`'s parameters."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values, names = listed(inputs), parameters_of(model, positional=True)
    names += [f"input_{index}" for index in range(len(names), len(values))]
    return dict(zip(names, values, strict=False))


def named_inputs(model: torch.nn.Module, inputs: Inputs) -> Tensors:
    tensors = {name: as_tensor(value) for name, value in named_arguments(model, inputs).items()}
    if not tensors:
        raise ExportError("The model needs at least one example input.")
    return tensors


def call_arguments(
    model: torch.nn.Module, inputs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """By keyword if `forward` has a parameter for each name, and otherwise in order."""
    in_order = list(inputs) == parameters_of(model, positional=True)[: len(inputs)]
    if not in_order and set(inputs) <= set(parameters_of(model, positional=False)):
        return (), dict(inputs)
    return tuple(inputs.values()), {}


def listed(inputs: Any) -> list[Any]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise ExportError(
            f"Inputs must be tensors or numeric arrays, not {type(value).__name__}. "
            "An example may also hold None, bools, numbers and text. Stack a list of pictures."
        )
    tensor = value.detach().to("cpu", torch.float32 if value.is_floating_point() else None)
    if tensor.numel() == 0 or tensor.isnan().any():
        raise ExportError(f"An input of shape {list(tensor.shape)} is empty or holds NaN.")
    return tensor.contiguous()


def parameters_of(model: torch.nn.Module, positional: bool) -> list[str]:
    kinds: list[Any] = [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    kinds.append(
        inspect.Parameter.POSITIONAL_ONLY if positional else inspect.Parameter.KEYWORD_ONLY
    )
    return [p.name for p in inspect.signature(model.forward).parameters.values() if p.kind in kinds]


def as_feeds(inputs: Tensors) -> dict[str, np.ndarray]:
    return {name: x.numpy() for name, x in inputs.items()}


def with_batch(inputs: Tensors, batched: Sequence[str], size: int) -> Tensors:
    """`size` samples. Repeats are altered, so that a graph that mixes up samples shows it."""
    generator = torch.Generator().manual_seed(0)
    resized = dict(inputs)
    for name in batched:
        count = len(inputs[name])
        tensor = resized[name] = inputs[name][torch.arange(size) % count]
        repeats = tensor[count:]
        if tensor.is_meta:
            continue
        if tensor.is_floating_point():
            repeats *= 1 - torch.rand(repeats.shape, generator=generator) / 2
        elif tensor.ndim > 1:
            repeats.copy_(repeats.flip(-1))
    return resized


def resized(inputs: Tensors, specs: Sequence[TensorSpec], label: str, size: int) -> Tensors:
    """The inputs with the dynamic axis `label` cut or repeated to `size`."""
    changed = with_batch(inputs, [s.name for s in specs if s.shape[:1] == [label]], size)
    for spec in specs:
        for axis in (axis for axis in range(1, len(spec.shape)) if spec.shape[axis] == label):
            x = changed[spec.name]
            changed[spec.name] = x.index_select(
                axis, torch.arange(size, device=x.device) % x.shape[axis]
            )
    return changed
