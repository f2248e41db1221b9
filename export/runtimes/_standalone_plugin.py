"""Runs a plugin on torch tensors with no engine, by making the calls that TensorRT would make."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trt_plugins import _fields
from trt_plugins._gpu import never_freed
from trt_plugins._plugin import Plugin, fields_of
from trt_plugins._registry import creators, find_tensorrt

TORCH_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}
_TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


class StandalonePlugin:
    """Created for a build, serialised, created again for the runtime and attached to a context."""

    def __init__(self, settings: Plugin, layer: str = "") -> None:
        self.trt: Any = find_tensorrt()
        creator, phase = creators(self.trt)[settings.name], self.trt.TensorRTPhase
        arrays = _fields.to_arrays(fields_of(settings))
        fields = _fields.to_collection(self.trt, arrays)
        self.built = creator.create_plugin(layer, fields, phase.BUILD)
        loaded = creator.create_plugin(layer, self.built.get_fields_to_serialize(), phase.RUNTIME)
        self.running = loaded.attach_to_context(None)
        # Plugins are TensorRT's to free. Early releases of version 10 crash if Python does it.
        never_freed((self.built, loaded, self.running))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, on torch's current stream. The inputs must be on the current GPU."""
        enqueue, outputs = self.bind(*(tensor.contiguous() for tensor in inputs))
        enqueue()
        return outputs

    def bind(self, *inputs: torch.Tensor) -> tuple[Callable[[], None], list[torch.Tensor]]:
        """For contiguous inputs: a call of `enqueue`, and the outputs that each such call fills."""
        given = self._describe(inputs)
        types = self.built.get_output_data_types([description.type for description in given])
        shapes = self.built.output_shapes([tensor.shape for tensor in inputs])
        outputs = [
            inputs[0].new_empty(shape, dtype=TORCH_TYPES[type_.name])
            for shape, type_ in zip(shapes, types, strict=True)
        ]
        described = given, self._describe(outputs)
        workspace = inputs[0].new_empty(
            self.built.get_workspace_size(*described), dtype=torch.uint8
        )
        self.running.set_tactic(0)
        self.running.on_shape_change(*described)

        def enqueue() -> None:
            pointers = ([tensor.data_ptr() for tensor in side] for side in (inputs, outputs))
            stream = torch.cuda.current_stream().cuda_stream
            self.running.enqueue(*described, *pointers, workspace.data_ptr(), stream)

        return enqueue, outputs

    def _describe(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        descriptions = [self.trt.PluginTensorDesc() for _ in tensors]
        for description, tensor in zip(descriptions, tensors, strict=True):
            description.dims = self.trt.Dims(list(tensor.shape))
            description.type = getattr(self.trt.DataType, _TYPE_NAMES[tensor.dtype])
        return descriptions
