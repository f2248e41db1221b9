"""Writes fp16 or bf16 into a folded fp32 graph, and keeps in fp32 what would not survive it.

A node stays in fp32 if:
- a weight or a constant is beyond the type's range, as a mask of `finfo.min` is;
- an activation reaches half of that range, or would on dynamic axes of 65,536 (see `_peaks.py`);
- a value is so small that it would lose its digits, as an epsilon of 1e-12 would;
- ONNX or TensorRT lacks the operator in that type;
- it is arithmetic on shapes or positions, or an If or a Loop.
"""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ..graph._marks import layer_name
from ..graph._nodes import SHAPE_READERS, add_initializer, node_like, op_type
from ..report import KeptInFp32
from ._simplify import finish

DTYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
HEADROOM = 2  # other inputs than the measured ones will reach further
_FP32 = ir.DataType.FLOAT
_NO_BF16_IN_TENSORRT = ("HardSwish", "Mish", "Celu", "ConvTranspose", "LpNormalization")
_KEEPS_TINY = ("Expand", "Reshape", "Squeeze", "Unsqueeze", "Sqrt", "Pow", "Reciprocal")
_KEEPS_HUGE = (
    *("Add", "Sub", "Mul", "Neg", "Where", "Min", "Max", "Clip", "Cast", "Pad", "Trilu"),
    *("Expand", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Concat", "Tile"),
)


def lower_precision(
    model: ir.Model, precision: str, peaks: dict[str, float], cast_io: bool, fp32_statistics: bool
) -> list[KeptInFp32]:
    """Converts the model in place. Returns the nodes that had to stay in fp32."""
    return _Converter(model, precision, peaks).run(cast_io, fp32_statistics)


class _Converter:
    """A converted node's readers get a Cast back to fp32, which converted readers then skip."""

    def __init__(self, model: ir.Model, precision: str, peaks: dict[str, float]) -> None:
        self.model, self.graph = model, model.graph
        self.precision, self.dtype = precision, DTYPES[precision]
        self.limits = ml_dtypes.finfo(self.dtype.numpy())
        self.peaks = {
            value: peaks.get(name, 0.0)
            for name, value in ir.convenience.create_value_mapping(model.graph).items()
        }
        self.narrow: dict[ir.Value, ir.Value] = {}
        self.tiny: dict[ir.Value, str] = {}
        self._spread_huge_constants()

    def _spread_huge_constants(self) -> None:
        """A mask of finfo.min is all zeros on an input without padding, but not on every input."""
        huge: dict[ir.Value | None, float] = {
            value: self._peak(value)[1]
            for value in self.graph.initializers.values()
            if value.dtype == _FP32 and self._overflow(value)
        }
        for node in (node for node in self.graph if op_type(node) in _KEEPS_HUGE):
            reach = max((huge.get(value, 0) for value in node.inputs), default=0)
            # As a bound, a huge number is no value. An infinite one has its like in every type.
            if node.op_type in ("Min", "Max", "Clip"):
                reach = huge.get(node.inputs[0], 0)
            if 0 < reach < np.inf:
                huge[node.outputs[0]] = reach
                self.peaks[node.outputs[0]] = max(self.peaks[node.outputs[0]], reach)

    def run(self, cast_io: bool, fp32_statistics: bool) -> list[KeptInFp32]:
        kept, nodes = [], self._nodes_on_data()
        originals = list(self.graph.outputs)
        for value in self.graph.inputs:
            if cast_io and value.dtype == _FP32:
                if reason := self._overflow(value):
                    kept.append(KeptInFp32(value.name or "", "input", reason))
                else:
                    self._narrow_in_place(value)
        for node in nodes:
            if not any(value and value.dtype == _FP32 for value in node.inputs):
                continue
            inputs, outputs = self._convertible(node)
            if fp32_statistics and op_type(node) == "BatchNormalization":
                inputs = {0: inputs[0]}
            if reason := self._obstacle(node, inputs):
                kept.append(KeptInFp32(layer_name(node), node.op_type, reason))
                continue
            for index, value in inputs.items():
                node.replace_input_with(index, self._narrowed(value, node))
            for value in outputs:
                self._narrow_in_place(value)
        for index, original in enumerate(originals):
            value = self.graph.outputs[index]
            if cast_io and value.dtype == _FP32 and not self._overflow(value):
                self.graph.outputs[index] = self._narrowed(value, None)
            output = self.graph.outputs[index]
            output.name, original.name = original.name, output.name
        finish(self.model)
        return kept

    def _nodes_on_data(self) -> list[ir.Node]:
        """Arithmetic on shapes and positions stays in fp32, where its integers are exact."""
        data, nodes = set(self.graph.inputs), []
        for node in self.graph:
            reads_data = _has_body(node) or data.intersection(node.inputs)
            if reads_data and op_type(node) not in SHAPE_READERS:
                data.update(node.outputs)
                nodes.append(node)
        return nodes

    def _convertible(self, node: ir.Node) -> tuple[dict[int, ir.Value], list[ir.Value]]:
        """The fp32 inputs that the schema lets be narrow, and the outputs that follow them."""
        opset = self.model.opset_imports[node.domain]
        if _has_body(node) or not onnx.defs.has(node.op_type, opset, node.domain):
            return {}, []
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        inputs, types = {}, set()
        for index, value in enumerate(node.inputs):
            formal = schema.inputs[min(index, len(schema.inputs) - 1)]
            if (
                value
                and value.dtype == _FP32
                and f"tensor({self.dtype.name.lower()})" in formal.types
            ):
                inputs[index] = value
                types.add(formal.type_str)
        formals = [
            schema.outputs[min(i, len(schema.outputs) - 1)] for i in range(len(node.outputs))
        ]
        if any(isinstance(v.type, ir.SequenceType) for v in (*node.inputs, *node.outputs) if v):
            return {}, []
        return inputs, [
            v for v, f in zip(node.outputs, formals, strict=True) if f.type_str in types
        ]

    def _obstacle(self, node: ir.Node, inputs: dict[int, ir.Value]) -> str:
        if not inputs:
            return f"it has no {self.precision} form"
        if self.precision == "bf16" and node.op_type in _NO_BF16_IN_TENSORRT:
            return "TensorRT has no bf16 form of it"
        for value in (*inputs.values(), *node.outputs):
            if reason := self._overflow(value):
                return reason
        for value in inputs.values():
            if reason := self.tiny.get(value) or self._underflow(value):
                # An epsilon must reach the division that it guards.
                if value.const_value is not None or node.op_type in _KEEPS_TINY:
                    self.tiny.update(dict.fromkeys(node.outputs, reason))
                return reason
        return next(filter(None, map(self._underflow, node.outputs)), "")

    def _overflow(self, value: ir.Value) -> str:
        what, peak = self._peak(value)
        largest = float(self.limits.max)
        if peak * (HEADROOM if value.const_value is None else 1) <= largest:
            return ""
        return f"{what} reaches {peak:.3g}, and {self.precision} ends at {largest:.5g}"

    def _underflow(self, value: ir.Value) -> str:
        """Below the smallest normal number digits are lost, which matters if all are there."""
        what, peak = self._peak(value)
        if 0 < peak < float(self.limits.tiny) / 8:
            return f"{what} is at most {peak:.3g}, too small for {self.precision}"
        return ""

    def _peak(self, value: ir.Value) -> tuple[str, float]:
        if value.const_value is None:
            return "an activation", self.peaks.get(value, 0.0)
        name = value.name if "." in (value.name or "") else "a constant"
        return str(name), float(np.abs(value.const_value.numpy()).max(initial=0))

    def _narrowed(self, value: ir.Value, reader: ir.Node | None) -> ir.Value:
        if value not in self.narrow:
            if value.const_value is not None:
                array = value.const_value.numpy().astype(self.dtype.numpy())
                self.narrow[value] = add_initializer(
                    self.graph, f"{value.name}.{self.precision}", array
                )
            else:
                cast = node_like(value, "Cast", [value], {"to": int(self.dtype)}, self.dtype)
                if reader is None:
                    self.graph.append(cast)
                else:
                    self.graph.insert_before(reader, cast)
                self.narrow[value] = cast.outputs[0]
        return self.narrow[value]

    def _narrow_in_place(self, value: ir.Value) -> None:
        cast = node_like(value, "Cast", [value], {"to": int(_FP32)}, _FP32)
        wide, producer = cast.outputs[0], value.producer()
        if producer is None:
            self.graph.insert_before(self.graph[0], cast)
        else:
            self.graph.insert_after(producer, cast)
        value.replace_all_uses_with(wide, replace_graph_outputs=True)
        for node, index in wide.uses():
            if node is cast or op_type(node) in SHAPE_READERS:
                node.replace_input_with(index, value)
        value.type = ir.TensorType(self.dtype)
        self.narrow[wide] = value


def _has_body(node: ir.Node) -> bool:
    return any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
