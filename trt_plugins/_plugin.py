"""The base class, which speaks TensorRT's IPluginV3 protocol."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from . import _fields
from ._errors import PluginError, keep_failure
from ._gpu import Launch, run_on_stream

# Element types go by TensorRT's names, the same in every edition of it.
FLOATS = ("FLOAT", "HALF", "BF16")
C_TYPES = {"FLOAT": "float", "HALF": "Half", "BF16": "BFloat", "INT32": "int", "INT64": "long long"}


class Tensor(NamedTuple):
    """A contiguous tensor in GPU memory."""

    pointer: int
    type: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Plugin:
    """A plugin is a dataclass of int and float fields that fills in the first part below.

    Its TensorRT base classes are mixed in on registration, because every edition has its own.
    """

    name: ClassVar[str]
    input_types: ClassVar[Sequence[Sequence[str]]]  # what each input may be
    optional_inputs: ClassVar[int] = 0
    workspace_bytes: ClassVar[int] = 0

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """Sizes are symbols during a build: pass them on, or use plain integers."""
        raise NotImplementedError

    def launches(self, inputs: list[Tensor], outputs: list[Tensor], workspace: int) -> list[Launch]:
        """The kernels to run, in order. Raises PluginError if the shapes do not fit together."""
        raise NotImplementedError

    # TensorRT's side.

    trt: ClassVar[Any]
    layer: str = dataclasses.field(init=False, repr=False)
    stored: dict[str, Any] = dataclasses.field(init=False, repr=False)

    @classmethod
    def create(cls, layer: str, fields: dict[str, _fields.Value]) -> Self:
        plugin: Any = cls.__new__(cls)
        plugin.__init__(**fields)  # first, so that a refusal leaves no C++ object behind
        for base in cls.__bases__[1:]:
            base.__init__(plugin)  # type: ignore[misc]
        plugin.layer = layer
        plugin.plugin_name, plugin.plugin_version, plugin.plugin_namespace = cls.name, "1", ""
        plugin.num_outputs = len(plugin.output_types([types[0] for types in cls.input_types]))
        # TensorRT holds only pointers into these arrays.
        plugin.stored = _fields.to_arrays(fields_of(plugin))
        return plugin

    def get_capability_interface(self, capability: Any) -> Self:
        return self

    def clone(self) -> Self:
        return self.create(self.layer, fields_of(self))

    def attach_to_context(self, context: Any) -> Self:
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return _fields.to_collection(self.trt, self.stored)

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        types = [_name(type_) for type_ in input_types]
        missing = len(self.input_types) - len(types)
        fit = all(name in allowed for name, allowed in zip(types, self.input_types, strict=False))
        with keep_failure(self.layer):
            if not (fit and 0 <= missing <= self.optional_inputs):
                expected = ", ".join("|".join(allowed) for allowed in self.input_types)
                raise PluginError(f"{self.name} takes ({expected}), not ({', '.join(types)}).")
        return [getattr(self.trt.DataType, name) for name in self.output_types(types)]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        shapes = self.output_shapes([[dims[i] for i in range(len(dims))] for dims in inputs])
        return [
            self.trt.DimsExprs([builder.constant(n) if isinstance(n, int) else n for n in shape])
            for shape in shapes
        ]

    def supports_format_combination(self, position: int, tensors: Any, num_inputs: int) -> bool:
        types = [tensor.desc.type.name for tensor in tensors[: position + 1]]
        if position < num_inputs:
            allowed = self.input_types[position]
        else:
            allowed = [self.output_types(types[:num_inputs])[position - num_inputs]]
        return types[position] in allowed and tensors[position].desc.format.name == "LINEAR"

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        """Nothing is prepared ahead, so that TensorRT-RTX can build without a GPU."""

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        """Every launch is planned from the shapes that `enqueue` receives."""

    def set_tactic(self, tactic: int) -> None:
        """There is one tactic."""

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return self.workspace_bytes

    def enqueue(
        self,
        input_descriptions: Any,
        output_descriptions: Any,
        input_pointers: Sequence[int],
        output_pointers: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        with keep_failure(self.layer):
            inputs = _tensors(input_descriptions, input_pointers)
            outputs = _tensors(output_descriptions, output_pointers)
            run_on_stream(stream, self.launches(inputs, outputs, workspace))


def fields_of(plugin: Plugin | type[Plugin]) -> dict[str, _fields.Value]:
    """The values of a plugin's fields, or the defaults of a plugin class."""
    return {f.name: getattr(plugin, f.name) for f in dataclasses.fields(plugin) if f.init}


@functools.cache  # The bindings search for it each time.
def _name(type_: Any) -> str:
    return type_.name


def _tensors(descriptions: Any, pointers: Sequence[int]) -> list[Tensor]:
    # Iterating over dims would end in a C++ exception, which costs five times as much as a slice.
    return [
        Tensor(pointer, _name(description.type), description.dims[:])
        for description, pointer in zip(descriptions, pointers, strict=True)
    ]
